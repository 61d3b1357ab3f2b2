"""Reading the `results` parameter: earlier runs, and the files of other tools."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import as_text, find_files
from rackbook.prose import listing
from rackbook.record import earlier
from rackbook.record.findings import Finding
from rackbook.record.result import Result, load
from rackbook.serving.analysis import points
from rackbook.serving.readers import deployment_names, formats, sweeps
from rackbook.serving.readers.fields import Point
from rackbook.serving.spec import Sweep

_SUMS = re.compile(r"profile_export_aiperf_.*|summary\.csv")


def import_results(sweep: Sweep, taken: Sequence[str] = ()) -> tuple[pd.DataFrame, list[Finding]]:
    """Read the points in the sweep's `results`. No deployment gets a name that is in `taken`."""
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
    rows += sweeps.deployments({path: it for path, it in read.items() if _is_original(path, read)})
    if not rows:
        raise UsageError(
            f"results: found no results in {listing([*damaged.values(), *read, *runs], 4)}. Give a "
            "run folder of this notebook, or the JSON files of genai-perf, aiperf, guidellm, "
            "`vllm bench serve` or SGLang's bench_serving."
        )
    # A run that itself read results holds copies of them, without their requests.
    together = pd.concat([part.assign(part=number) for number, part in enumerate(rows)])
    together["rank"] = together["part"] + len(rows) * together["good_share"].notna()
    copies = together.groupby(["source", "load", "output_tokens_per_s"], dropna=False)["rank"]
    together = together[together["rank"] == copies.transform("max")]
    named = _with_unique_names(together, taken)
    return points.table(named), [*_skipped_files(read, damaged), *sweeps.joined(named)]


def _is_original(path: Path, read: dict[Path, list[Point]]) -> bool:
    """False for a copy of a result: a rounded CSV file, an aiperf phase, or vLLM's summary."""
    originals = [path.with_suffix(".json")] if path.suffix == ".csv" else []
    if path.name == "summary.json":
        originals.append(path.with_name("run=0.json"))
    if path.parent.parent.name == "phases":
        originals.append(path.parents[2] / path.name)
    return not any(map(read.get, originals))


def _saved(folder: Path, turns: list[Path], sweep: Sweep) -> list[pd.DataFrame]:
    """Read a notebook's folder. In an interleaved run, each turn becomes one launch."""
    parts = [_with_new_goodput(load(turn), sweep) for turn in turns]
    rows = [row | {"launch": row["launch"] + n} for n, part in enumerate(parts) for row in part]
    place = folder.parent.name if folder.name == load(folder).notebook else folder.name
    return [points.table(rows).assign(place=as_text(place), is_joined=False)] if rows else []


def _with_new_goodput(run: Result, sweep: Sweep) -> list[dict[str, Any]]:
    """A saved run's points, with their goodput recomputed for the sweep's latency limits."""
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


def _with_unique_names(rows: pd.DataFrame, taken: Sequence[str]) -> pd.DataFrame:
    """Add the folder to names that several deployments share, and then a number if necessary."""
    groups = rows.groupby(["part", "deployment", "place"], sort=False)
    uses = Counter([*taken, *(name for (_, name, _), _ in groups)])
    given: Counter[str] = Counter()
    parts = []
    for (_, name, place), group in groups:
        name = f"{name} ({place})" if uses[name] > 1 else name
        given[name] += 1
        parts.append(group.assign(deployment=f"{name} {given[name]}" if given[name] > 1 else name))
    return pd.concat(parts)


def _skipped_files(read: dict[Path, list[Point]], damaged: dict[Path, str]) -> Iterator[Finding]:
    if damaged:
        text = (
            f"Skipped damaged results: {listing(damaged.values(), 4)}. Copy or measure them again."
        )
        yield Finding("warning", "damaged-result", text, list(damaged))
    # Each tool leaves inputs and raw records beside its result, and some add a sweep summary.
    with_result = {path.parent for path, found in read.items() if found}
    others = (
        path
        for path in read
        if path.parent not in with_result and deployment_names.DATA.search(path.name)
    )
    foreign = [path for path in others if not _SUMS.fullmatch(path.name)]
    if foreign:
        text = f"Skipped files that are not results of a supported tool: {listing(foreign, 4)}."
        yield Finding("warning", "not-a-result", text, foreign)
