"""Earlier runs and other tools' files, sorted into deployments."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import find_files
from rackbook.prose import listing
from rackbook.record import earlier
from rackbook.record.findings import Finding
from rackbook.record.result import Result, load
from rackbook.serving import formats, places, points
from rackbook.serving.formats import Point
from rackbook.serving.spec import Sweep

_SETTING = ("tool", "model", "asked_input_tokens", "asked_output_tokens")
_SUMS = re.compile(r"profile_export_aiperf_.*|summary\.csv")


def import_results(sweep: Sweep, taken: Sequence[str] = ()) -> tuple[pd.DataFrame, list[Finding]]:
    """The points in the sweep's `results`, under names that are not `taken`."""
    runs, others = earlier.among(find_files(sweep.results or ()))
    read: dict[Path, list[Point]] = {}
    damaged: dict[Path, str] = {}
    for path in others:
        try:
            read[path] = formats.read(path)
            if any("output_tokens_per_s" not in point for point in read[path]):
                raise ValueError("its throughput is not a number")
        except (ValueError, OSError) as error:
            read.pop(path, None)
            damaged[path] = f"{path} ({error})"

    rows = []
    for folder, turns in runs.items():
        try:
            rows += _saved(folder, turns, sweep)
        except UsageError as error:
            damaged[folder] = str(error).partition(". ")[0]
    rows += _deployments({path: found for path, found in read.items() if _is_main(path, read)})
    if not rows:
        raise UsageError(
            f"results: nothing to read in {listing([*damaged.values(), *read, *runs], 4)}. Give a "
            "folder of this notebook, or the JSON that genai-perf, aiperf, guidellm or vllm bench "
            "serve saved."
        )
    # A run that itself read results holds copies of them, without their requests.
    together = pd.concat([part.assign(part=number) for number, part in enumerate(rows)])
    together["rank"] = together["part"] + len(rows) * together["good_share"].notna()
    copies = together.groupby(["source", "load", "output_tokens_per_s"], dropna=False)["rank"]
    together = together[together["rank"] == copies.transform("max")]
    return points.table(_told_apart(together, taken)), list(_left_out(read, damaged))


def _is_main(path: Path, read: dict[Path, list[Point]]) -> bool:
    """A result is written again: as rounded CSV, for each of aiperf's phases, in vLLM's summary."""
    originals = [path.with_suffix(".json")] if path.suffix == ".csv" else []
    if path.name == "summary.json":
        originals.append(path.with_name("run=0.json"))
    if path.parent.parent.name == "phases":
        originals.append(path.parents[2] / path.name)
    return not any(map(read.get, originals))


def _saved(folder: Path, turns: list[Path], sweep: Sweep) -> list[pd.DataFrame]:
    """A notebook folder's points, if it has any. An interleaved point's turns are its launches."""
    parts = [_against_limits(load(turn), sweep) for turn in turns]
    rows = [row | {"launch": row["launch"] + n} for n, part in enumerate(parts) for row in part]
    place = folder.parent.name if folder.name == load(folder).notebook else folder.name
    return [points.table(rows).assign(place=place)] if rows else []


def _against_limits(run: Result, sweep: Sweep) -> list[dict[str, Any]]:
    """A saved run's points, with their goodput under today's limits."""
    launches = run.tables.get("launches")
    if launches is None or "output_tokens_per_s" not in launches:  # another notebook's
        return []
    measured = run.tables["requests"].groupby(points.POINT) if "requests" in run.tables else []
    good = {
        key: points.goodput(rows, sweep.max_ttft_ms, sweep.max_itl_ms) for key, rows in measured
    }
    launches = launches.drop(columns=[name for name in launches if name.startswith("good")])
    return [
        row | good.get(tuple(row[name] for name in points.POINT), {})
        for row in launches.to_dict("records")
    ]


def _deployments(read: dict[Path, list[Point]]) -> list[pd.DataFrame]:
    """Files are one deployment's where their paths differ only in the load.

    A load that comes again starts another, unless its tool marks it as a repeat: nothing else says
    that it was the same server.
    """
    groups: dict[tuple[object, ...], list[Point]] = {}
    seen: Counter[tuple[object, ...]] = Counter()
    for path, found in read.items():
        launch = places.repeat(path) or 0
        for point in found:
            load = (point.get("concurrency"), point.get("rate"))
            if "in_flight" not in point and {"requests_per_s", "latency_ms_mean"} <= point.keys():
                point["in_flight"] = point["requests_per_s"] * point["latency_ms_mean"] / 1e3
            label = points.load_label(*load, point.get("in_flight"))
            own = (load, point.get("requests")) if len(found) == 1 else ((), None)
            key = (places.of(path, *own), *(str(point.get(name)) for name in _SETTING))
            seen[key, label, launch] += 1
            about = {"load": label, "source": str(path), "launch": launch}
            groups.setdefault((*key, seen[key, label, launch]), []).append(
                {"complete": True} | point | about
            )
    names = places.shortest([key[0] for key in groups if isinstance(key[0], tuple)])
    tables = [points.table(rows) for rows in groups.values()]
    return [
        _in_order(table).assign(deployment=name, place=table["tool"])
        for table, name in zip(tables, names, strict=True)
    ]


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    by = next((name for name in ("rate", "concurrency") if rows[name].notna().all()), "in_flight")
    return rows.sort_values(by, kind="stable")


def _told_apart(rows: pd.DataFrame, taken: Sequence[str]) -> pd.DataFrame:
    """Deployments of one name get their folder after it, and failing that a number."""
    groups = rows.groupby(["part", "deployment", "place"], sort=False)
    uses = Counter([*taken, *(name for (_, name, _), _ in groups)])
    given: Counter[str] = Counter()
    parts = []
    for (_, name, place), group in groups:
        name = f"{name} ({place})" if uses[name] > 1 else name
        given[name] += 1
        parts.append(group.assign(deployment=f"{name} {given[name]}" if given[name] > 1 else name))
    return pd.concat(parts) if parts else rows


def _left_out(read: dict[Path, list[Point]], damaged: dict[Path, str]) -> Iterator[Finding]:
    if damaged:
        text = f"Damaged, and left out: {listing(damaged.values(), 4)}. Copy again, or run again."
        yield Finding("warning", "damaged-result", text, list(damaged))
    # Each tool leaves inputs and raw records beside its result, and some sum up their sweeps.
    with_result = {path.parent for path, found in read.items() if found}
    others = (
        path for path in read if path.parent not in with_result and places.DATA.search(path.name)
    )
    foreign = [path for path in others if not _SUMS.fullmatch(path.name)]
    if foreign:
        text = f"Not results of a known tool, and left out: {listing(foreign, 4)}."
        yield Finding("warning", "not-a-result", text, foreign)
