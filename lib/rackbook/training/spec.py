"""What to train, and what to forecast."""

from dataclasses import dataclass
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs import gpu_models
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.units import parse_gbit_s
from rackbook.inputs.values import Files, Share, between, choose, dtype_of, one_of, pairs, split
from rackbook.launch.job import Nodes
from rackbook.prose import listing
from rackbook.training.workload import DIMENSIONS, MODELS, PARALLELISMS, Workload

MAX_LAYERS = 1_000
MAX_WIDTH = 1 << 20


def _model(value: Any) -> str | dict[str, int]:
    """The name of a preset, or all dimensions."""
    if not isinstance(value, dict) and not {"=", "{"} & set(str(value)):
        return choose(value, {key: name for name in MODELS for key in (name.lower(), name)})
    given = {}
    for typed, size in pairs(value).items():
        name = one_of(typed, DIMENSIONS)
        given[name] = between(1, MAX_LAYERS if name == "layers" else MAX_WIDTH)(size)
    if missing := [name for name in ("layers", "hidden", "heads") if name not in given]:
        raise UsageError(f"give {listing(missing)} too, as in layers=4,hidden=512,heads=8.")
    shape = {"kv_heads": given["heads"], "ffn": given["hidden"] * 7 // 2, "vocab": 32_000} | given
    if shape["hidden"] % (2 * shape["heads"]) or shape["heads"] % shape["kv_heads"]:
        raise UsageError(
            "hidden must be a multiple of 2 × heads, and heads a multiple of kv_heads."
        )
    if shape["vocab"] < 2:
        raise UsageError("vocab must be at least 2.")
    return {name: shape[name] for name in DIMENSIONS}


def _parallelisms(value: Any) -> tuple[str, ...]:
    words = (one_of(word, ("all", *PARALLELISMS), fsdp2="fsdp") for word in split(value))
    if not (names := tuple(dict.fromkeys(words))):
        raise UsageError(f"choose at least one of {', '.join(PARALLELISMS)}.")
    return ("all",) if "all" in names else names


def _gpu(value: Any) -> str:
    if not (model := gpu_models.find_model(str(value))):
        names = [model.name for model in gpu_models.MODELS]
        raise UsageError(f"the peak of {value!r} is not known. Choose from: {', '.join(names)}.")
    return model.name


@documented
@dataclass(frozen=True, kw_only=True)
class Training:
    """Which model to train, how to distribute it, and which other scales to forecast."""

    model: Annotated[str | dict[str, int], _model] = parameter(
        "tiny",
        "tiny, 1B, 8B, 70B, or dimensions such as layers=4,hidden=512,heads=8,kv_heads=2,ffn=1792,"
        "vocab=32000. The last three are optional.",
    )
    parallelism: Annotated[tuple[str, ...], _parallelisms] = parameter(
        "all", "ddp, fsdp, hsdp, or a list. all is each one that fits in memory."
    )
    sequence_length: Annotated[int, between(2, 1 << 24)] | None = parameter(
        None, "Tokens per sequence. Default: 128 for tiny, and otherwise 4,096."
    )
    batch_size: Annotated[int, between(1, 1 << 16)] = parameter(1, "Sequences per rank and step.")
    dtype: Annotated[str, dtype_of("auto", "bfloat16", "float32")] = parameter(
        "auto", "bfloat16 (mixed precision) or float32. auto uses bfloat16 on GPUs."
    )
    checkpointing: bool = parameter(
        False, "Recompute the activations of each block, to save memory."
    )
    compile: bool = parameter(False, "Compile each block with torch.compile.")
    warmup: Annotated[int, between(2, 10_000)] = parameter(2, "Untimed steps.")
    iterations: Annotated[int, between(3, 10_000)] = parameter(5, "Timed steps.")
    baseline: Files | None = parameter(
        None, "A collectives run folder or nccl-tests logs. Default: measure the collectives."
    )
    forecast_nodes: tuple[Nodes, ...] | None = parameter(
        None, "Node counts to forecast, besides the measured one. Default: 1, 2, 4, ... 1,024."
    )
    link_gbit_s: Annotated[float, parse_gbit_s] | None = parameter(
        None,
        "Total link rate per node, used only if no collective between nodes was measured. "
        "Default: detected, or else 400 Gbit/s per rank.",
    )
    gpu: Annotated[str, _gpu] | None = parameter(
        None, "A GPU type such as H100, to forecast from `baseline` without measuring."
    )
    efficiency: Share = parameter("40%", "With `gpu`: the share of its peak that compute reaches.")

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.gpu and not self.baseline:
            text = "a forecast without measuring needs nccl-tests logs. Set `-p baseline=FILE`."
            raise FieldError("gpu", text)
        if self.gpu and self.dtype == "float32":
            raise FieldError("dtype", "a forecast without measuring knows only the bfloat16 peak.")

    @property
    def parallelisms(self) -> tuple[str, ...]:
        return PARALLELISMS if self.parallelism == ("all",) else self.parallelism

    def workload(self, device: str, ranks_per_node: int) -> Workload:
        """The work of one rank, with the defaults that depend on the device filled in."""
        sizes = MODELS[self.model] if isinstance(self.model, str) else self.model.values()
        layers, hidden, heads, kv_heads, ffn, vocab = sizes
        usual_dtype = "float32" if device == "cpu" else "bfloat16"
        return Workload(
            layers,
            hidden,
            heads,
            kv_heads,
            ffn,
            vocab,
            sequence_length=self.sequence_length or (128 if self.model == "tiny" else 4096),
            batch_size=self.batch_size,
            dtype=usual_dtype if self.dtype == "auto" else self.dtype,
            checkpointing=self.checkpointing,
            compile=self.compile,
            device=device,
            ranks_per_node=ranks_per_node,
        )
