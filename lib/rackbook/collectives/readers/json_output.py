"""The JSON file that nccl-tests writes with -J, as its src/util.cu defines it.

The file holds the whole environment of the job, with its secrets. Only NCCL_ALGO is taken from it.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackbook.collectives.readers.sections import Device, Log, Row, Section

MAX_CHARACTERS = 1 << 28
_START = re.compile(r'\s*\{(?s:.*)"args"\s*:\s*\[')
_NEXT_ROW = re.compile(r',\s*\{\s*"size"')
_PLACEMENTS = ("out_of_place", "in_place")


def is_json_output(head: str) -> bool:
    return bool(_START.match(head))


def parse_json(path: Path, text: str) -> Log:
    text = re.sub(r'(?<=":)-?inf\b', '"inf"', text)  # C prints this, but it is not JSON
    try:
        document, damage = _load(text)
        return Log(path, [_section(document)], damage)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return Log(path, [], "it is not the complete JSON output of one nccl-tests run")


def _load(text: str) -> tuple[Any, str | None]:
    with suppress(ValueError):
        return json.loads(text), None
    last_row = [match.start() for match in _NEXT_ROW.finditer(text)][-1]
    return json.loads(text[:last_row] + "]}"), "its JSON ends early"


def _section(document: dict[str, Any]) -> Section:
    config, results = document["config"], document.get("results") or []
    section = Section(binary=str(document["args"][0]), has_start=True, devices=_devices(config))
    halves = [result[key] for result in results for key in _PLACEMENTS if result.get(key)]
    time = "cputime" if any("cpu_time" in half for half in halves) else "time"
    section.columns = ["redop", "root", *[time, "algbw", "busbw", "#wrong"] * 2]
    section.rows = list(map(_row, results))
    section.out_of_bounds = int(document.get("out_of_bounds", {}).get("count", 0))
    if footer := _starting_with(document, "average_bus_band"):
        section.average = float(_starting_with(footer, "band"))
        section.saw_end = True
        section.too_slow = footer.get("okay") in ("false", False)
    else:
        section.error = next((str(it)[:300] for it in document.get("errors", []) if it), None)
    for entry in document.get("env", []):
        if entry.startswith("NCCL_ALGO="):
            section.transport.hosts[""].settings["NCCL_ALGO"] = entry.partition("=")[2][:100]
    return section


def _starting_with(values: dict[str, Any], prefix: str) -> Any:
    """Some versions spell these keys with "bandwidith"."""
    return next((value for key, value in values.items() if key.startswith(prefix)), None)


def _devices(config: dict[str, Any]) -> dict[int, Device]:
    """The file lists only the first GPU of each process."""
    per_process = min(256, int(config.get("nthreads", 1)) * int(config.get("ngpus", 1)))
    listed = {int(device["rank"]): device for device in config.get("devices", [])}
    return {
        rank + n: Device(
            int(first.get("group", 0)),
            str(first["hostname"]),
            f"{first['device'] + n} [{'' if n else first['device_hex']}]",
            str(first["device_info"]).strip()[:80],
        )
        for rank, first in listed.items()
        for n in range(per_process)
        if not n or rank + n not in listed
    }


def _row(result: dict[str, Any]) -> Row:
    cells = [str(int(result["root"]))]
    for half in (result.get(key) or {} for key in _PLACEMENTS):
        values = [half.get("time", half.get("cpu_time")), *map(half.get, ["alg_bw", "bus_bw"])]
        cells += ["N/A" if value is None else repr(float(value)) for value in values]
        cells.append("N/A" if half.get("nwrong") is None else str(int(half["nwrong"])))
    size, count = (min(int(result[key]), 1 << 62) for key in ("size", "count"))
    return Row(size, count, str(result["type"]), str(result["redop"]), cells)
