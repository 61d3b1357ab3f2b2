"""Finding the files that users name. Ranks import this, so it uses only the standard library."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rackbook.errors import UsageError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
MAX_FILES = 100_000


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does. If it names no user, it is part of the file name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def find_files(paths: Paths) -> list[Path]:
    """List the files that a file, a folder, a glob or a list of them names, without repeats."""
    found: dict[Path, Path] = {}
    for pattern in [paths] if isinstance(paths, str | os.PathLike) else paths:
        matches = []
        for path in _matches(expand_user(pattern)):
            matches.append(path)
            if len(found) + len(matches) > MAX_FILES:
                raise UsageError(
                    f"{pattern} matches over {MAX_FILES:,} files. Use a narrower pattern."
                )
        if not matches or not str(pattern):
            raise UsageError(f"no file found at {str(pattern)!r} (relative to {Path.cwd()}).")
        for path in sorted(matches, key=natural):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _matches(pattern: Path) -> Iterable[Path]:
    # A name that exists is taken as it is, even with brackets or stars in it.
    text = glob.escape(str(pattern)) if os.path.lexists(pattern) else str(pattern)
    for match in map(Path, glob.iglob(text, recursive=True)):  # noqa: PTH207
        if match.is_file():
            yield match
        for folder, subfolders, names in os.walk(match):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            inside = (Path(folder, name) for name in names if not name.startswith("."))
            yield from filter(Path.is_file, inside)


def as_text(name: str | os.PathLike[str]) -> str:
    """A file's name for tables and messages. Bytes that are not UTF-8 are written as `\\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def as_pattern(name: str) -> str:
    """A pattern for `find_files` that can be saved, even if the name is not UTF-8."""
    if as_text(name) == name:
        return name
    return re.sub("[\udc80-\udcff]", "[! -~]", glob.escape(name))


def natural(name: object) -> list[str]:
    """A sort key that puts node2 before node10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]
