"""How a pod sends its ranks' output and files through its log.

Every message has a number. A reader can therefore start again after a broken connection, skip
what it already has, and notice if log rotation has removed something that it has not.
"""

import base64
import json
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rackbook.errors import Error
from rackbook.record.folder import explained

_MESSAGE = re.compile(r"@pod (\d+) (\{.*\})\s*")
_GROWING = (".jsonl", ".log")  # ranks only append to these
_PIECE_BYTES = 10_000  # container runtimes split lines at 16 KiB


class Writer:
    def __init__(self, folders: Sequence[Path], write: Callable[[str], object]) -> None:
        self._folders, self._write = folders, write
        self._number = 0
        # Each file's bytes, and its time of change. The notebook already has the ranks' inputs.
        inputs = {path: path.stat() for folder in folders for path in folder.glob("*.npz")}
        self._sent = {path: (now.st_size, now.st_mtime_ns) for path, now in inputs.items()}

    def send(self, **message: Any) -> None:
        """Send a `line` of output, or the `end`. An empty message is a heartbeat."""
        self._write(f"@pod {self._number} {json.dumps(message)}")
        self._number += 1

    def send_files(self, *, only_growing: bool) -> None:
        """Send what was appended to the logs and samples, and other files whole if they changed."""
        for path in sorted(path for folder in self._folders for path in folder.rglob("*")):
            grows = path.suffix in _GROWING
            if (grows or not only_growing) and not path.name.startswith("."):
                with suppress(FileNotFoundError, IsADirectoryError):
                    self._send_file(path, grows)

    def _send_file(self, path: Path, grows: bool) -> None:
        now = path.stat()
        if self._sent.get(path) == (now.st_size, now.st_mtime_ns):
            return
        with path.open("rb") as file:
            file.seek(self._sent.get(path, (0, 0))[0] if grows else 0)
            for number, piece in enumerate(iter(partial(file.read, _PIECE_BYTES), b"")):
                data = base64.b64encode(zlib.compress(piece)).decode()
                self.send(file=str(path), data=data, append=grows or number > 0)
            self._sent[path] = file.tell(), now.st_mtime_ns


class Reader:
    def __init__(self, node: str, folders: Sequence[Path], show: Callable[[str], object]) -> None:
        self._node, self._folders, self._show = node, folders, show
        self._expected = 0
        self.has_ended = False
        self.last_words = ""  # the last line that was no message, such as the end of a traceback

    def feed(self, line: str) -> bool:
        """Act on a line of the log. Return whether it was a new message."""
        if not (match := _MESSAGE.fullmatch(line)):
            self.last_words = line.strip()[:200] or self.last_words
            return False
        if (lost := int(match[1]) - self._expected) > 0:
            raise Error(
                f"{lost:,} lines of the pod's log on {self._node} were lost, probably to log "
                "rotation. Run it again with less output (NCCL_DEBUG), or closer to the cluster"
            )
        if lost < 0:
            return False
        self._expected += 1
        self.last_words = ""
        message = json.loads(match[2])
        self.has_ended = "end" in message
        if "line" in message:
            self._show(message["line"])
        if "file" in message:
            self._store(Path(message["file"]), message["data"], message["append"])
        return True

    def _store(self, path: Path, data: str, append: bool) -> None:
        if ".." in path.parts or not any(map(path.is_relative_to, self._folders)):
            raise Error(f"the pod on {self._node} sent {path}, which is outside the run's folders")
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if append else "wb") as file:
                file.write(zlib.decompress(base64.b64decode(data)))
