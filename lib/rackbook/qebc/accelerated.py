"""A faster drop-in replacement for TorchRec's quantized EmbeddingBagCollection.

    fast = accelerate(module)
    fast(features)  # the same KeyedTensor as module(features)

This file imports only torch and TorchRec. Copy it into a server, with lookup.c beside it.
"""

import copy
import ctypes
import mmap
import os
import re
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torchrec.quant import embedding_modules as stock
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in lookup.c
_BITS = {"INT2": 2, "INT4": 4, "INT8": 8, "FP16": 16, "FP32": 32}
_INTEGERS = {torch.int32: 4, torch.int64: 8}
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # since Linux 6.1
_PF_FORKNOEXEC = 0x40  # the flag of a forked process in /proc/self/stat


def accelerate(module: torch.nn.Module) -> torch.nn.Module:
    """Return a faster module with the same call, output and state_dict as the given QEBC.

    Memory: the two modules share their tables, and nothing is copied. Weights loaded into either
    module apply to both. A call temporarily uses 8 bytes per bag, plus 8 bytes per id for 256 bags
    at a time.

    Huge pages: Linux is asked to move the tables to huge pages in place, which takes under a second
    per GB. `.huge_pages` is the fraction that was moved. Call this before a server forks.

    `.engine` is `rackbook` (lookup.c, compiled by this call), `fbgemm` (its operator, called
    directly) or `stock`. If it is not `rackbook`, `.reason` says why. A call that the engine does
    not support, such as one with an id out of range, runs the stock code. Calls are thread-safe.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"accelerate takes a quantized EmbeddingBagCollection, not {module!r:.80}")
    if isinstance(module, Accelerated):
        return module
    if (kind := _KINDS.get(type(module))) is None:
        name = f"{type(module).__module__}.{type(module).__qualname__}"
        warnings.warn(
            f"{name} is not TorchRec's quantized EBC, so it is not changed.", stacklevel=2
        )
        return module
    fast: Accelerated = kind.__new__(kind)
    # The new module gets its own hooks and lists of children, but shares the tables.
    for name, value in vars(module).items():
        fast.__dict__[name] = copy.copy(value) if isinstance(value, dict | set) else value
    fast.__dict__["_source"] = module  # torch's load hooks have only a weak reference to it
    # If this is set, the stock code assumes that every call has the first call's key order.
    setattr(fast, "__cache_features_order", False)
    fast.lookup()
    return fast


class Accelerated(stock.EmbeddingBagCollection):  # type: ignore[misc]
    _lookup: "_Lookup | None" = None

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        plain = type(features) is KeyedJaggedTensor and not _is_tracing()
        if plain and (out := self.lookup()(features)) is not None:
            return KeyedTensor(self._embedding_names, self._length_per_key, out)
        return super().forward(features)

    @property
    def engine(self) -> str:
        return self.lookup().engine

    @property
    def reason(self) -> str:
        return self.lookup().reason

    @property
    def huge_pages(self) -> float:
        """The fraction of the tables' bytes that are currently on huge pages."""
        held = self.lookup().held
        return sum(map(_bytes_on_huge_pages, held)) / max(1, sum(map(torch.numel, held)))

    def lookup(self) -> "_Lookup":
        """Return the lookup. It is rebuilt if the tables were moved, replaced, pruned or hooked."""
        lookup, state = self._lookup, [_state(tbe) for tbe in self._emb_modules]
        if lookup is None or lookup.state != state:
            lookup = self._lookup = _Lookup(self, state)
        return lookup

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lookup": None}  # a copy has other addresses


class AcceleratedProcessed(stock.FeatureProcessedEmbeddingBagCollection, Accelerated):  # type: ignore[misc]
    """Its feature processor runs first, and then `Accelerated.forward`."""


_KINDS = {
    stock.EmbeddingBagCollection: Accelerated,
    stock.FeatureProcessedEmbeddingBagCollection: AcceleratedProcessed,
}


def _is_tracing() -> bool:
    """A tracer would not see what lookup.c does, and its tensors may have no storage."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def _state(tbe: Any) -> tuple[int, int, bool]:
    """The addresses of the tables, and whether `forward` does more than a plain lookup."""
    buffers = tbe._buffers  # ten times as fast as through the module's attributes
    does_more = (
        tbe.index_remapping_hash_table_cpu is not None
        or buffers["index_remappings_array"].numel()
        or buffers["index_remapping_hash_table"].numel()
        or tbe._forward_hooks
        or tbe._forward_pre_hooks
    )
    return tbe.weights_host.data_ptr(), tbe.weights_dev.data_ptr(), bool(does_more)


class _Lookup:
    """The state that a module's calls share. A call changes only the cache of plans."""

    def __init__(self, module: Accelerated, state: list[tuple[int, int, bool]]) -> None:
        tbes = module._emb_modules  # FBGEMM's table-batched embeddings: one per pooling mode
        self.state, self.weighted = state, module.is_weighted()
        self.dtype, self.width = module.output_dtype(), sum(module._length_per_key)
        self.held = [tbe.weights_host for tbe in tbes]  # keeps them alive while a call reads them
        self.engine = "stock"
        self.reason = (
            next(filter(None, map(_unsupported, tbes)), "") if tbes else "it has no tables"
        )
        if self.reason:
            return
        self.device, self.tbe = _weights(tbes[0]).device, tbes[0]
        for weights in self.held:
            _ask_for_huge_pages(weights)
        try:
            features = [feature for tbe in tbes for feature in _features(tbe)]
            if self.dtype not in _FORMATS:
                raise NotImplementedError(f"lookup.c does not support {self.dtype} output")
            self.kernel, self.count = _compiled(), len(features)
            self.engine, plan = "rackbook", partial(_layout, features)
        except NotImplementedError as error:
            self.engine, self.reason = "stock" if tbes[1:] else "fbgemm", str(error)
            self.operands, plan = _operands(self.tbe), partial(_permutation, self.device)
        self.plan = lru_cache(64)(partial(plan, module._feature_names))

    def __call__(self, features: KeyedJaggedTensor) -> Any:
        """Return the pooled values, or None if the stock code must handle this call."""
        if self.engine == "stock" or features.variable_stride_per_key():
            return None
        keys, ids, lengths = tuple(features.keys()), features.values(), features.lengths()
        weights = features.weights_or_none() if self.weighted else None
        plan, batch = self.plan(keys), features.stride()
        usable = (
            plan is not None
            and self._is_dense(ids) and ids.dtype in _INTEGERS and ids.dim() == 1
            and self._is_dense(lengths) and lengths.dtype in _INTEGERS
            and 0 < batch * len(keys) == lengths.numel()
        ) and (not self.weighted or (
            weights is not None and self._is_dense(weights) and not weights.requires_grad
            and weights.dtype is torch.float32 and weights.shape == ids.shape
        ))  # fmt: skip
        if not usable:
            return None
        if self.engine == "fbgemm":
            return self._through_fbgemm(plan, len(keys), ids, lengths, weights)
        out = torch.empty(batch, self.width, dtype=self.dtype, device=self.device)
        done = self.kernel(
            plan, self.count, len(keys), batch,
            ids.data_ptr(), _INTEGERS[ids.dtype], ids.numel(),
            lengths.data_ptr(), _INTEGERS[lengths.dtype],
            None if weights is None else weights.data_ptr(),
            out.data_ptr(), _FORMATS[self.dtype],
            torch.get_num_threads() if os.getpid() == _UNFORKED else 1,
        )  # fmt: skip
        return out if done else None

    def _is_dense(self, tensor: torch.Tensor) -> bool:
        plain = type(tensor) is torch.Tensor and tensor.device == self.device
        return plain and tensor.is_contiguous()

    def _through_fbgemm(self, plan: Any, keys: int, ids: Any, lengths: Any, weights: Any) -> Any:
        ops, tbe = torch.ops.fbgemm, self.tbe
        for order in plan:
            lengths, ids, weights = ops.permute_2D_sparse_data(
                order, lengths.view(keys, -1), ids, weights
            )
        ids = ids if ids.is_cpu else ids.int()
        offsets = ops.asynchronous_complete_cumsum(lengths.view(-1)).to(ids.dtype)
        rows, warning, before, after = self.operands
        ops.bounds_check_indices(rows, ids, offsets, tbe.bounds_check_mode_int, warning, weights)
        return ops.int_nbit_split_embedding_codegen_lookup_function(
            *before, ids, offsets, int(tbe.pooling_mode), weights, *after
        )


def _layout(features: list[tuple[int, ...]], names: list[str], keys: tuple[str, ...]) -> Any:
    """lookup.c's Features, for keys in this order."""
    numbers, column = [], 0
    for (*table, dim, mean), key in zip(features, _order(names, keys), strict=True):
        numbers += [*table, dim, mean, key, column]
        column += dim
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _permutation(device: torch.device, names: list[str], keys: tuple[str, ...]) -> Any:
    """For FBGEMM, the permutations that put these keys into the tables' order: none or one."""
    if (order := _order(names, keys)) == list(range(len(names))):
        return () if len(names) == len(keys) else None  # the stock code cuts off the rest
    return (torch.tensor(order, dtype=torch.int32, device=device),)


def _order(names: list[str], keys: tuple[str, ...]) -> list[int]:
    return list(map(list(keys).index, names))  # a list's error names the missing key, as TorchRec's


def _weights(tbe: Any) -> Any:
    return tbe.weights_host if tbe.host_size else tbe.weights_dev


def _unsupported(tbe: Any) -> str:
    """Why these tables need the stock code, or an empty string if they do not."""
    if type(tbe) is not stock.IntNBitTableBatchedEmbeddingBagsCodegen or tbe.uvm_size:
        return "its tables are virtual or cached"
    if not tbe.weight_initialized or _weights(tbe).is_meta:
        return "its tables are not initialized"
    if _weights(tbe).device != tbe.D_offsets.device:  # `to` moves the buffers, and not the tables
        return "its tables are not on its device"
    if _state(tbe)[2]:
        return "its tables are pruned, or have hooks"
    if tbe.pooling_mode.name not in ("SUM", "MEAN") or tbe.bounds_check_mode_int > 2:
        return "it does not pool, or does not check ids in the usual way"
    return ""


def _features(tbe: Any) -> list[tuple[int, ...]]:
    """For each feature: its table's address, rows, bytes per row, bits, dim and mean flag."""
    if not _weights(tbe).is_cpu:
        raise NotImplementedError("lookup.c runs only on CPUs")
    views, tables = tbe.split_embedding_weights_with_scale_bias(0), []
    for (name, rows, dim, kind, _), (view, *_) in zip(tbe.embedding_specs, views, strict=True):
        if kind.name not in _BITS or dim < 8 or tbe.scale_bias_size_in_bytes != 4:
            raise NotImplementedError(f"lookup.c cannot read {name}: {dim} × {kind.name}")
        tables.append((view.data_ptr(), rows, view.shape[1], _BITS[kind.name], dim))
    return [(*tables[at], tbe.pooling_mode.name == "MEAN") for at in tbe.feature_table_map]


def _operands(tbe: Any) -> tuple[Any, ...]:
    """The arguments of FBGEMM's operators that are the same in every call."""
    before = (
        _weights(tbe), tbe.weights_uvm,
        tbe.weights_placements, tbe.weights_offsets, tbe.weights_tys, tbe.D_offsets, tbe.total_D,
        tbe.max_int2_D, tbe.max_int4_D, tbe.max_int8_D, tbe.max_float16_D, tbe.max_float32_D,
    )  # fmt: skip
    after = (
        tbe.output_dtype, None, None, tbe.row_alignment,  # no cache weights or locations
        tbe.max_float8_D, tbe.fp8_exponent_bits, tbe.fp8_exponent_bias,
    )  # fmt: skip
    return tbe.rows_per_table, tbe.bounds_check_warning, before, after


@cache
def _compiled() -> Callable[..., int]:
    """Compile lookup.c and return its `pool` function. This takes a second and leaves no file."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise NotImplementedError("lookup.c needs an x86-64 CPU with AVX2")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ["-O2", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-shared", "-fPIC"]
    for threaded in (["-fopenmp"], []):
        try:
            with tempfile.TemporaryDirectory() as folder:
                source, library = Path(__file__).with_name("lookup.c"), f"{folder}/lookup.so"
                command = [*compiler, *flags, *threaded, str(source), "-o", library]
                subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
                pool = ctypes.CDLL(library).pool
        except (OSError, subprocess.SubprocessError) as error:
            message = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        else:
            address, number = ctypes.c_void_p, ctypes.c_int64
            pool.argtypes = [address if kind == "p" else number for kind in "pnnnpnnpnppnn"]
            return pool
    raise NotImplementedError(f"lookup.c could not be built; install gcc, or set CC ({message})")


def _was_forked() -> bool:
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_FORKNOEXEC)
    return False


# In a forked child, OpenMP would wait forever for the parent's threads, including torch's.
_UNFORKED = None if _was_forked() else os.getpid()


def _whole_pages(weights: torch.Tensor) -> range:
    start, end = weights.data_ptr(), weights.data_ptr() + weights.numel()
    return range(start + -start % _HUGE_PAGE, end - end % _HUGE_PAGE)


def _ask_for_huge_pages(weights: torch.Tensor) -> None:
    with suppress(OSError):
        # MADV_COLLAPSE would override the system setting `never`.
        setting = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        if (pages := _whole_pages(weights)) and "[never]" not in setting:
            where = ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages))
            for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
                ctypes.CDLL(None).madvise(*where, advice)


def _bytes_on_huge_pages(weights: torch.Tensor) -> int:
    found, pages = 0, _whole_pages(weights)
    with suppress(OSError):
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        for low, high, kb in re.findall(r"(?ms)^(\w+)-(\w+) .*?^AnonHugePages: +(\d+)", maps):
            overlap = min(int(high, 16), pages.stop) - max(int(low, 16), pages.start)
            found += max(0, min(overlap, int(kb) * 1024))
    return found
