"""Every path of a run folder, and writing a file whole or not at all."""

import errno
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from rackbook.errors import Error, UsageError, one_line
from rackbook.inputs.paths import expand_user, natural

FOLDER_VARIABLE = "RACKBOOK_FOLDER"  # how the runner tells a kernel where to write

_ATTEMPT = ".attempt-"
_LAG_S = 90  # NFS remembers for up to a minute that a file was absent
_RESERVE_BYTES = 512 * 1024


def safe_name(text: str) -> str:
    """Turn a user's text into a valid folder name."""
    return re.sub(r"[^\w=+.-]+", "_", text, flags=re.ASCII).strip(".")[:120] or "notebook"


def named_folder(path: Path) -> Path:
    """The folder that a user means by its path, or by that of its page or its result."""
    return path.parent if path.name in ("result.json", "report.html", "index.html") else path


class RunFolder:
    """The results of one command: an index, and a folder for each notebook or sweep point."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / "index.html"
        self.plan = path / "run.json"
        self.jobs = path / "slurm"
        self.junit = path / "junit.xml"
        self.lock = path / ".lock"
        self.nodes = path / "nodes.txt"  # on Kubernetes, those that all its notebooks use
        self.sources = path / "notebooks.rerun"  # those that a rerun took from an earlier folder

    @classmethod
    def new(cls) -> "RunFolder":
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        return cls(Path("outputs", name))

    @classmethod
    def at(cls, out: Path | None) -> "RunFolder":
        return cls(expand_user(out)) if out else cls.new()

    def notebook(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def foreign_pages(self) -> list[Path]:
        """An `index.html` or `junit.xml` in this folder that rackbook did not write."""
        marks = {
            self.index: b'<meta name="generator" content="rackbook">',
            self.junit: b'<testsuites name="rackbook"',
        }
        return [p for p, mark in marks.items() if p.exists() and mark not in p.read_bytes()[:500]]

    @property
    def captures(self) -> Path:
        """For profiler captures. They contain the environment, so they stay out of the folder."""
        return Path(f"{self.path.resolve()}.captures")

    @property
    def is_read_only(self) -> bool:
        return self.path.exists() and not os.access(self.path, os.W_OK)

    def check_space(self) -> None:
        """Raise an error unless there is room for the status and the report of a notebook."""
        trial = Folder(self.path)
        trial.hold_reserve()
        trial.reserve.unlink()

    def refresh(self) -> None:
        """List every folder, which makes NFS forget what it has cached about their files."""
        list(self.path.glob("*/*"))

    def notebooks(self, pattern: str = "*") -> list["Folder"]:
        """The latest attempt at each notebook."""
        results = sorted(self.path.glob(f"{pattern}/result.json"), key=natural)
        return [Folder(path.parent) for path in results if _ATTEMPT not in path.parent.name]


class Folder:
    """The folder with the results of one notebook."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.result = path / "result.json"
        self.notebook = path / "notebook.ipynb"
        self.report = path / "report.html"
        self.tables = path / "tables"
        self.logs = path / "logs"
        self.launcher_log = self.logs / "launcher.log"
        self.samples = path / "samples"  # raw files from the ranks, until they are in a table
        self.reserve = path / ".reserve"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def launch(self, number: int) -> "Folder":
        """The folder of one launch of an interleaved sweep point."""
        return Folder(self.path / f"launch-{number}")

    def launches(self) -> list["Folder"]:
        return RunFolder(self.path).notebooks("launch-*")

    def create(self) -> None:
        self.move_aside()
        with explained(self.path):
            self.logs.mkdir(parents=True, exist_ok=True)

    def move_aside(self) -> None:
        """Keep an earlier attempt, under another name."""
        with explained(self.path):
            if self.result.exists():
                names = (self.path.with_name(f"{self.path.name}{_ATTEMPT}{n}") for n in count(1))
                self.path.rename(next(name for name in names if not name.exists()))

    def latest(self) -> "Folder":
        """The attempt that replaced this one, or this one if none did."""
        return Folder(self.path.parent / self.path.name.partition(_ATTEMPT)[0])

    def hold_reserve(self) -> None:
        """Reserve space, so that the status and the report can be written if the disk fills up."""
        with whole(self.reserve) as path:
            path.write_bytes(os.urandom(_RESERVE_BYTES))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failed write into an error with a cause and a remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = os.strerror(error.errno).lower() if error.errno else error
        remedy = "Free some space, or choose another" if full else "Choose a writable"
        raise Error(f"cannot write {path}: {cause}. {remedy} run folder (`--out`).") from None


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and then rename it to `path`."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with whole(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def comes_true(is_there: Callable[[], object]) -> bool:
    """Wait for what another node wrote, as long as a shared file system may lag."""
    deadline = time.monotonic() + _LAG_S
    while not is_there():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def damaged(path: Path, error: Exception) -> UsageError:
    cause = one_line(error)[:160]
    return UsageError(f"{path} is damaged ({cause}). Copy it again from the original run.")
