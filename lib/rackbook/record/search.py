"""Finding every result below the folders that a user names."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.inputs.paths import Paths, expand_user
from rackbook.record.folder import Folder, named_folder


def find_results(paths: Paths) -> list[Folder]:
    """List the notebooks' folders at any depth, including earlier attempts, without repeats."""
    found: dict[Path, Folder] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = expand_user(given)
        pattern = glob.escape(str(path)) if path.exists() else str(path)
        matches = glob.glob(pattern, recursive=True) if str(given) else []  # noqa: PTH207
        folders = [folder for match in sorted(matches) for folder in _below(Path(match))]
        if not folders:
            raise UsageError(
                f"no run was found in {str(given)!r} (relative to {Path.cwd()}). Name a folder "
                "that rackbook wrote, such as outputs."
            )
        found |= {folder.path.resolve(): folder for folder in folders}
    return list(found.values())


def _below(top: Path) -> Iterator[Folder]:
    top = named_folder(top)
    seen, unreadable = set(), list[OSError]()
    for path, subfolders, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        folder, real = Folder(Path(path)), os.path.realpath(path)
        if real in seen:  # a link that leads back
            subfolders.clear()
        elif "result.json" in names or (folder.tables / "metrics.parquet").exists():
            subfolders.clear()  # the launches of an interleaved point are already in its table
            yield folder
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
    # Loading these fails, so they are named instead of being left out silently.
    yield from (Folder(Path(it.filename)) for it in unreadable if isinstance(it, PermissionError))
