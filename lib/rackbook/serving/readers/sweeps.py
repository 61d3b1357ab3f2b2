"""Grouping other tools' results into deployments: by what the files say, and then by path."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from rackbook.inputs.paths import as_text
from rackbook.record.findings import Finding
from rackbook.serving.analysis import points
from rackbook.serving.analysis.frontier import load_values
from rackbook.serving.readers import deployment_names
from rackbook.serving.readers.deployment_names import PathParts
from rackbook.serving.readers.fields import Point

_SETTINGS = ("tool", "model", "setup", "asked_input_tokens", "asked_output_tokens")
_NUMBER = re.compile(r"\d+(?:[._p]\d+)?")
# No file records the hardware, so paths that name different hardware are never joined.
_HARDWARE = re.compile(
    r"(?<![a-z])(?:(?:[tpdec]p|gpus?|nodes?|replicas?|n?v?fp|bf|int|mi|g[bh])[_=-]?\d+"
    r"|[abhl]\d\d0|\d+[x_-]?(?:gpu|node|replica|p\d+d)|vllm|sglang|trt|(?:dis)?agg)",
    re.I,
)


@dataclass
class _Curve:
    path: PathParts
    points: list[Point]
    is_joined: bool = False  # from paths that differ in more than the load

    @property
    def loads(self) -> set[str]:
        return {point["load"] for point in self.points}


def deployments(read: dict[Path, list[Point]]) -> list[pd.DataFrame]:
    """Return one table per deployment, with `is_joined`, and a `place` for names that repeat."""
    order = {as_text(path): index for index, path in enumerate(read)}
    curves = sorted(_curves(read), key=lambda curve: order[curve.points[0]["source"]])
    names = deployment_names.shortest_names([curve.path for curve in curves])
    namesakes = defaultdict(list)
    for name, curve in zip(names, curves, strict=True):
        namesakes[name].append(_descriptions(curve.points[0]))
    tables = []
    for name, curve in zip(names, curves, strict=True):
        kinds = zip(_descriptions(curve.points[0]), *namesakes[name], strict=True)
        place = next((kind[0] for kind in kinds if len(set(kind)) > 1), None)
        table = points.table(curve.points).assign(
            deployment=name, place=place or curve.points[0]["tool"], is_joined=curve.is_joined
        )
        tables.append(table.loc[load_values(table).sort_values(kind="stable").index])
    return tables


def joined(rows: pd.DataFrame) -> Iterator[Finding]:
    """Say which deployments were put together although their paths differ."""
    for name, curve in rows[rows["is_joined"]].groupby("deployment", sort=False):
        sources = curve["source"].unique()
        text = (
            f"{name}: {len(sources):,} files, such as {sources[0]}, state the same settings at "
            "different loads, so they were read as one sweep. If they are different deployments, "
            "put the load in their names, as in a-concurrency8 and b-concurrency16."
        )
        yield Finding("info", "one-sweep", text, [name])


def _with_paths(read: dict[Path, list[Point]]) -> Iterator[Point]:
    for path, found in read.items():
        for point in found:
            load = (point.get("concurrency"), point.get("rate"))
            own = (load, point.get("requests")) if len(found) == 1 else ((), None)
            parts = deployment_names.deployment_path(path, *own)
            yield point | {
                "source": as_text(path),
                "launch": deployment_names.repeat(path) or int(point.get("launch", 0)),
                "path": parts,
                "bare_path": deployment_names.deployment_path(path, *own, bare=True),
                # If the path names the load, the rest of it names the deployment.
                "names_load": parts != deployment_names.deployment_path(path, (), own[1]),
            }


def _curves(read: dict[Path, list[Point]]) -> list[_Curve]:
    curves = _by_path(_with_paths(read), "path")
    for position in range(1, 7):
        curves = _join(curves, partial(_without_number, position), fewest=2)
    curves = _join(curves, lambda path: _NUMBER.sub("#", "/".join(path)), fewest=2)
    for position in range(1, 4):  # two names could as well be two deployments
        curves = _join(curves, partial(_without_part, position), fewest=3)
    # This comes last, because the number in `run_2` may equal the load by chance.
    rest = [point for curve in curves if not curve.is_joined for point in curve.points]
    return [*_by_path(rest, "bare_path"), *(curve for curve in curves if curve.is_joined)]


def _by_path(found: Iterable[Point], key: str) -> list[_Curve]:
    groups = defaultdict(list)
    for point in found:
        groups[point[key], _settings(point)].append(point)
    return [curve for (path, _), alike in groups.items() for curve in _split(path, alike)]


def _split(path: PathParts, alike: list[Point]) -> list[_Curve]:
    """Separate other servers and lengths. A load that appears again may be another server's too."""
    # If each load ran in a job of its own, each has another address, which then means nothing.
    servers = {str(point.get("server")) for point in alike}
    by_server = len(servers) < len(alike)
    curves: list[_Curve] = []
    for point in alike:
        for curve in curves:
            first = curve.points[0]
            if (
                (not by_server or first.get("server") == point.get("server"))
                and _has_same_lengths(first, point)
                and all(_turn(other) != _turn(point) for other in curve.points)
            ):
                curve.points.append(point)
                break
        else:
            curves.append(_Curve(path, [point]))
    return curves


def _join(curves: list[_Curve], pattern: Callable[[PathParts], str], fewest: int) -> list[_Curve]:
    """Join single loads whose files agree and whose paths fit one pattern, if no load repeats."""
    groups = defaultdict(list)
    for index, curve in enumerate(curves):
        first, text = curve.points[0], "/".join(curve.path)
        key = (pattern(curve.path), _settings(first), str(first.get("server")))
        is_free = len(curve.loads) == 1 and not first["names_load"]
        groups[(*key, *_HARDWARE.findall(text)) if is_free else index].append(curve)
    result = []
    for group in groups.values():
        found = [point for curve in group for point in curve.points]
        loads = {point["load"] for point in found}
        if len(loads) == len(group) >= fewest and all(
            _has_same_lengths(found[0], p) for p in found
        ):
            path = deployment_names.common([curve.path for curve in group])
            is_plain = len({point["bare_path"] for point in found}) == 1
            result.append(_Curve(path, found, is_joined=not is_plain))
        else:
            result += group
    return result


def _without_number(position: int, path: PathParts) -> str:
    text = "/".join(path)
    start, end = ([(0, 0)] * position + [it.span() for it in _NUMBER.finditer(text)])[-position]
    return f"{text[:start]}#{text[end:]}"


def _without_part(position: int, path: PathParts) -> str:
    return "/".join("#" if len(path) - at == position else part for at, part in enumerate(path))


def _turn(point: Point) -> tuple[str, int]:
    return point["load"], point["launch"]


def _settings(point: Point) -> str:
    return str([point.get(name) for name in _SETTINGS])


def _has_same_lengths(one: Point, other: Point) -> bool:
    """Compare the actual lengths where none were stated. Few requests sample a dataset poorly."""
    served = min(it.get("requests", 0) - it.get("errors", 0) for it in (one, other))
    factor = 1.25 + 3 / math.sqrt(max(1, served))
    return all(
        max(one[name], other[name]) <= factor * min(one[name], other[name])
        for name in ("input_tokens", "output_tokens")
        if one.get(name) and other.get(name) and f"asked_{name}" not in one
    )


def _descriptions(point: Point) -> list[str]:
    """Words that may distinguish two deployments of one name. An address may hold a secret."""
    lengths = (
        f"{tokens:.0f} {kind}"
        for kind in ("in", "out")
        if (tokens := point.get(f"asked_{kind}put_tokens", point.get(f"{kind}put_tokens")))
    )
    return [point["tool"], str(point.get("model", "")), " ".join(lengths)]
