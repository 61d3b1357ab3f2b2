"""Deriving a deployment's name, and the number of a repeat, from the path of a result file."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rackbook.inputs.paths import as_text

PathParts = tuple[str, ...]

DATA = re.compile(r"\.(jsonl?|csv)(\.(gz|bz2|xz))?$", re.I)
_USUAL_NAME = re.compile(r"profile_export.*|results?|benchmarks?|artifacts?|")
_LOAD_WORD = r"(?:max.)?concurrency|(?:request.)?rate|conc?|users|qps|rps|c"
_STAMP = re.compile(r"\d{8}[-_T]\d{6}|infqps")
_COUNT = re.compile(r"(?<![a-z])(?:n|np|(?:num.)?(?:prompts|requests))[_=-]?(\d+)", re.I)
_WORD = r"[^_-]+"
_MOST_SENT = 1.05  # times the successful requests. A larger `n16` is probably a node count.
# `vllm bench sweep` counts its repeats from 0, and aiperf from 1.
_REPEAT = re.compile(r"/run=(\d+)(?=\.json$)|/profile_runs/(?:run|trial)_(\d+)(?=/)")


def repeat(path: Path) -> int | None:
    """Return which repeat of a point a file holds, counted from 0, if its path says so."""
    match = _REPEAT.search(str(path.absolute()))
    return match and int(match[1] or int(match[2]) - 1)


def deployment_path(
    path: Path, load: Sequence[float | None], requests: float | None, *, bare: bool = False
) -> PathParts:
    """Remove the load, repeat, time stamp and generic names such as `results` from a path.

    The load needs a label, as in `c8`. With `bare`, a number that equals the load is removed too.
    """
    path = Path(_REPEAT.sub("", as_text(path.absolute())))
    head, tail = path.parts[1:-3], _STAMP.sub("", DATA.sub("", "/".join(path.parts[1:][-3:])))
    if requests:  # often a multiple of the load; some tools count only those that succeeded
        most = _MOST_SENT * requests
        tail = _COUNT.sub(lambda it: "" if requests <= int(it[1]) <= most else it[0], tail)
    for number in filter(None, load):
        digits = re.escape(f"{number:g}").replace(r"\.", "[._p]")  # 0.5 is also written 0p5
        value = rf"(?<![\d.])0*{digits}(?:\.0+)?(?!\.?\d)"
        labelled = rf"(?<![a-z])(?:{_LOAD_WORD})[_=-]?{value}|{value}[_-]?(?:qps|rps|users)"
        tail, hits = re.subn(labelled, "", tail, flags=re.I)
        if bare and not hits:
            tail = re.sub(rf"(.*)(?<![a-z]){value}(?![a-z])", r"\1", tail, flags=re.I)
    parts = (re.sub(r"([_-])[_-]+", r"\1", part).strip("_-") for part in tail.split("/"))
    return (*head, *(part for part in parts if not _USUAL_NAME.fullmatch(part))) or ("results",)


def common(paths: list[PathParts]) -> PathParts:
    """What paths of equal length share, word by word: `a_r1` and `a_r2` give `a`."""
    shared = []
    for parts in zip(*paths, strict=False):
        words = [set(re.findall(_WORD, part)) for part in parts]
        kept = [word for word in re.findall(_WORD, parts[0]) if all(word in it for it in words)]
        shared.append(parts[0] if len(set(parts)) == 1 else "_".join(kept))
    return tuple(filter(None, shared)) or ("results",)


def shortest_names(paths: list[PathParts]) -> list[str]:
    """Name each path by the fewest parts that distinguish it from the others."""
    distinct = set(paths)
    shared = 0
    while len({path[: shared + 1] for path in distinct}) == 1 and all(
        len(path) > shared + 1 for path in distinct
    ):
        shared += 1
    starts = Counter(path[:end] for path in distinct for end in range(len(path) + 1))
    return [
        "/".join(path[shared : next((n for n in ends if starts[path[:n]] == 1), None)][-3:])
        for path in paths
        for ends in [range(shared + 1, len(path) + 1)]
    ]
