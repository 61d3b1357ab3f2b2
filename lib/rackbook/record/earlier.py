"""Separating earlier runs from other tools' files, for a parameter that accepts both."""

from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.record.folder import Folder, RunFolder
from rackbook.record.result import load


def among(paths: Iterable[Path]) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Return the result folders that hold some of these files, and the files outside any run.

    Each result folder maps to the folders with its tables: itself, or the launches of an
    interleaved point. An attempt is skipped if the attempt that replaced it has results.
    """
    is_result = cache(_is_result)
    places = {path: path.resolve() for path in paths}
    found = dict.fromkeys(f for place in places.values() for f in place.parents[:2] if is_result(f))
    folders = {
        folder: [turn.path for turn in Folder(folder).launches()] or [folder]
        for folder in found
        if folder.parent not in found and not _is_replaced(folder, found)
    }
    runs = [RunFolder(folder.parent) for folder in found]
    ours = {*found, *(p for r in runs for p in (r.plan, r.index, r.junit, r.jobs, r.sources))}
    others = [path for path, place in places.items() if ours.isdisjoint([place, *place.parents])]
    return folders, others


def _is_result(path: Path) -> bool:
    """Other tools write a `result.json` too. With tables beside it, it is ours even if damaged."""
    folder = Folder(path)
    with suppress(UsageError):
        return folder.result.is_file() and (folder.tables.is_dir() or bool(load(path)))
    return False


def _is_replaced(folder: Path, found: Container[Path]) -> bool:
    latest = Folder(folder).latest()
    return latest.path != folder and latest.path in found and latest.tables.is_dir()
