"""The write and read speed of a folder, without the page cache."""

import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from rackbook.inputs.paths import expand_user
from rackbook.record.provenance import output_of

_BLOCK = 4 << 20


def measure_folder(folder: str, size: int, progress: Callable[[], None]) -> dict[str, Any]:
    """Return `write_gb_s` and `read_gb_s`, or an `error`, or why the folder was `skipped`."""
    path = expand_user(os.path.expandvars(folder)).absolute()
    if output_of("stat", "-f", "-c", "%T", str(path)).strip() in ("tmpfs", "ramfs"):
        return {"skipped": f"{path} is in memory, not on a disk"}
    if not hasattr(os, "O_DIRECT"):
        return {"skipped": "this system cannot bypass the page cache"}
    try:
        # The file has no name, so nothing is left even if this process is killed.
        with tempfile.TemporaryFile(dir=path, buffering=0) as file:
            return _write_and_read(file.fileno(), size // _BLOCK, progress)
    except OSError as error:
        return {"error": f"{path}: {error.strerror or error}"}


def _write_and_read(file: int, blocks: int, progress: Callable[[], None]) -> dict[str, Any]:
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return {"skipped": "the file system has no direct I/O to bypass the page cache"}
    buffer = mmap.mmap(-1, _BLOCK)  # direct I/O needs aligned memory
    buffer.write(os.urandom(_BLOCK))  # random data cannot be compressed
    speeds = {}
    for name, transfer in {"write_gb_s": os.pwritev, "read_gb_s": os.preadv}.items():
        start, moved = time.perf_counter(), 0
        for block in range(blocks):
            moved += transfer(file, [buffer], block * _BLOCK)
            progress()
        os.fsync(file)
        if moved < blocks * _BLOCK:
            raise OSError("only part of the file was written or read")
        speeds[name] = moved / (time.perf_counter() - start) / 1e9
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)  # some file systems cache regardless
    return speeds
