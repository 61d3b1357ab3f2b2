"""The implementations that are compared. Each is a callable that takes a KeyedJaggedTensor."""

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import ShardingEnv, fused_params, sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingPlan
from torchrec.fx import symbolic_trace

from rackbook.launch.rank import hardware
from rackbook.qebc.accelerated import accelerate
from rackbook.qebc.worker.models import Model
from rackbook.record.provenance import hostname

Serve = Callable[[KeyedJaggedTensor], Any]

_TBE = "IntNBitTableBatchedEmbeddingBagsCodegen"


@dataclass(frozen=True)
class Builder:
    model: Model
    dtype: str
    eager: Any  # the stock module, whose tables the traced and compiled variants share
    example: KeyedJaggedTensor  # needs a batch of 2 or more, or export treats it as a constant
    shards: int = 2
    run_id: str = ""  # AOTInductor's library is built once per run

    def build(self, name: str) -> Any:
        match name:
            case "eager":
                return self.eager
            case "script":
                return torch.jit.script(symbolic_trace(_Holder(self.eager), leaf_modules=[_TBE]))
            case "accelerated":  # uses new tables, so that eager does not get huge pages too
                return accelerate(self.model.quantized(self.dtype))
            case "compile":
                torch.compiler.reset()
                torch._dynamo.config.cache_size_limit = 256  # above it, calls silently run eager
                return torch.compile(_Holder(_without_caches(self.eager)))
            case "aot":
                return _ahead_of_time(self.eager, self.example, self.run_id)
            case "qec":
                return self.model.quantized(self.dtype, pooled=False)
        whole = self.build("qec" if name.startswith("qec_") else "eager")
        try:
            return _sharded(whole, name.removeprefix("qec_"), self.shards, self.model)
        except AttributeError as error:
            if self.dtype != "fp16":
                raise
            raise ValueError(
                f"sharding needs a scale and bias, which fp16 tables do not have ({error})"
            ) from error


class _Holder(torch.nn.Module):
    """TorchRec traces and shards a module only as the child of another."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        return self.inner(features)


def _sharded(module: Any, sharding: str, shards: int, model: Model) -> Serve:
    """Shard a module for inference: one process drives every shard."""
    device = model.device
    if device.type == "cuda" and shards > (gpus := torch.cuda.device_count()):
        raise ValueError(
            f"{shards} shards need {shards} GPUs, but there are {gpus}. Lower `shards`"
        )
    set_propogate_device(True)  # otherwise TorchRec assumes that every shard is on a GPU
    pooled = hasattr(module, "embedding_bags")
    # If the two modules differ in this setting, loading succeeds but the output is wrong.
    split = {fused_params.FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS: True}
    kind = QuantEmbeddingBagCollectionSharder if pooled else QuantEmbeddingCollectionSharder
    sharder = kind(fused_params=split)
    placements = {
        f"table_{index}": {
            "table_wise": sharding_plan.table_wise(rank=index % shards),
            "row_wise": sharding_plan.row_wise(),
            "column_wise": sharding_plan.column_wise(ranks=list(range(shards))),
        }[sharding]
        for index in range(len(model.tables))
    }
    plan = sharding_plan.construct_module_sharding_plan(
        module, placements, sharder, local_size=shards, world_size=shards, device_type=device.type
    )
    holder = _Holder(module)
    weights = holder.state_dict()
    env = ShardingEnv.from_local(shards, 0)
    sharded = _shard_modules(holder, env, device, ShardingPlan({"inner": plan}), [sharder])
    sharded.load_state_dict(weights)
    return sharded.inner  # type: ignore[no-any-return]


class _NoCache:
    def pop(self) -> None:
        return None


def _without_caches(module: Any) -> Any:
    """Return a copy of the module that shares its tables, and that torch's compilers can trace.

    They cannot trace the C++ counters and queue of FBGEMM's GPU cache, which these tables do not
    use, and they lose the names of tensors that are not buffers.
    """
    clone, tbes = _shallow_copy(module), [_shallow_copy(tbe) for tbe in module._emb_modules]
    for tbe in tbes:
        tbe.timestep_counter = tbe.timestep_prefetch_size = None
        tbe.lxu_cache_locations_list = _NoCache()
        for name in [name for name, value in vars(tbe).items() if torch.is_tensor(value)]:
            tbe.register_buffer(name, vars(tbe).pop(name))
    del clone.embedding_bags  # views of the same memory
    clone._emb_modules, clone.tbes, clone.register_tbes = tbes, torch.nn.ModuleList(tbes), True
    return clone


def _shallow_copy(module: Any) -> Any:
    clone = copy.copy(module)
    clone._buffers, clone._modules = dict(module._buffers), dict(module._modules)
    return clone


class _TensorInputs(torch.nn.Module):
    def __init__(self, inner: Any, keys: list[str]) -> None:
        super().__init__()
        self.inner, self.keys = inner, keys

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor, weights: Any = None) -> Any:
        return self.inner(KeyedJaggedTensor(self.keys, ids, weights, lengths)).values()


def _tensors(request: KeyedJaggedTensor) -> tuple[torch.Tensor, ...]:
    weights = request.weights_or_none()
    return request.values(), request.lengths(), *([] if weights is None else [weights])


def exported(eager: Any, example: KeyedJaggedTensor) -> Any:
    """Export the module as a graph with tensor inputs, for any batch size and any number of ids."""
    keys, arguments = example.keys(), _tensors(example)
    sizes = ({0: Dim.AUTO}, {0: len(keys) * Dim("batch")}, {0: Dim.AUTO})[: len(arguments)]
    module = _TensorInputs(_without_caches(eager), keys)
    return torch.export.export(module, arguments, dynamic_shapes=sizes, strict=False)


def _ahead_of_time(eager: Any, example: KeyedJaggedTensor, run_id: str) -> Serve:
    """Build one AOTInductor library for all batch sizes. It uses eager's tables, not a copy."""
    from torch import _inductor
    from torch._inductor.runtime.runtime_utils import cache_dir  # type: ignore[attr-defined]

    program = exported(eager, example)
    cache_key = f"{run_id} {torch.__version__} {hardware.cpu_name()} {program}"
    package = Path(cache_dir(), f"qebc-{hashlib.sha256(cache_key.encode()).hexdigest()[:32]}.pt2")
    if not package.exists():
        draft = package.with_stem(f"{package.stem}-{hostname()}-{os.getpid()}")
        options = {"aot_inductor.package_constants_in_so": False}
        _inductor.aoti_compile_and_package(
            program, package_path=str(draft), inductor_configs=options
        )
        draft.replace(package)
    compiled = _inductor.aoti_load_package(str(package))
    tensors = {**program.state_dict, **program.constants}
    constants = {name: tensors[name] for name in compiled.get_constant_fqns()}
    compiled.load_constants(constants, check_full_update=True, user_managed=True)
    names, widths = eager._embedding_names, eager._length_per_key
    run = compiled.loader.boxed_run  # avoids the pytree overhead of calling `compiled` itself
    return lambda request: KeyedTensor(names, widths, run(list(_tensors(request)))[0])
