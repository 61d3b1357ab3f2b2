"""Refusing a model that does not fit, and finding one that does."""

from collections.abc import Iterator
from dataclasses import replace

from rackbook.errors import Error
from rackbook.inputs.units import format_size
from rackbook.prose import count
from rackbook.training.spec import Training
from rackbook.training.workload import MODELS


def fitting(spec: Training, device: str, nodes: int, per_node: int, memory: int) -> list[str]:
    """The parallelisms to measure, given `memory` bytes per rank. `all` leaves out the others."""
    work = spec.workload(device, per_node)
    needs = {name: work.memory_bytes(name, nodes) for name in spec.parallelisms}
    too_large = [name for name, need in needs.items() if need > memory]
    if not too_large or (spec.parallelism == ("all",) and len(too_large) < len(needs)):
        return [name for name in needs if name not in too_large]
    name = min(too_large, key=needs.__getitem__)
    remedies = list(_remedies(replace(spec, parallelism=(name,)), device, nodes, per_node, memory))
    text = (
        f"this model needs about {format_size(needs[name])} per rank under {name} on "
        f"{count(nodes * per_node, 'rank')}, but a rank has {format_size(memory)}."
    )
    if remedies:
        text += f" Each of these would fit: {'; '.join(remedies)}."
    else:
        text += " Use a smaller model and a shorter `sequence_length`."
    raise Error(f"{text} To forecast without measuring, set `gpu` and `baseline`.")


def _remedies(spec: Training, device: str, nodes: int, per_node: int, memory: int) -> Iterator[str]:
    """The smallest change of each kind that makes the model fit."""

    def fits(nodes: int, **changes: object) -> bool:
        changed = replace(spec, **changes)  # type: ignore[arg-type]
        work = changed.workload(device, per_node)
        return work.memory_bytes(changed.parallelisms[0], nodes) <= memory

    length = spec.workload(device, per_node).sequence_length
    options: dict[str, list[object]] = {
        "parallelism": ["fsdp"],
        "checkpointing": ["true"],
        "batch_size": [spec.batch_size >> shift for shift in range(spec.batch_size.bit_length())],
        "sequence_length": [length >> shift for shift in range(1, 4) if length >> shift > 1],
        "model": list(reversed(MODELS)),
    }
    for name, values in options.items():
        if found := next((value for value in values if fits(nodes, **{name: value})), None):
            yield f"`-p {name}={found}`"
    for checkpointing in dict.fromkeys([spec.checkpointing, True]):
        changes = {"parallelism": "fsdp", "checkpointing": checkpointing}
        if enough := next((nodes << n for n in range(11) if fits(nodes << n, **changes)), None):
            if enough > nodes or checkpointing != spec.checkpointing:
                with_it = " with checkpointing" if checkpointing else ""
                yield f"fsdp{with_it} on {count(enough, 'node')}"
            return
