"""The job's process, and the nsys process around it."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rackbook.nsight.wrapper import shim

_POLL_S = 0.05
_REPORT_TIMEOUT_S = 1800  # for nsys to write its report after the job has ended


class JobProcess:
    """Runs the command under shim.py, which runs under nsys.

    nsys connects a job's output to pipes, and exits when `--duration` expires. The job's next print
    would then kill it, and its exit status would be lost. So the shim gives the job the wrapper's
    own file descriptors, and writes its process id and exit status to files.
    """

    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self._command, self._scratch, self._log = command, scratch, scratch / "nsys.log"
        self._signals: list[int] = []
        # Under nohup, SIGHUP stays ignored.
        self._forwarded = [n for n in shim.SIGNALS if signal.getsignal(n) != signal.SIG_IGN]

    def _read_number(self, name: str) -> int | None:
        with suppress(OSError, ValueError):
            return int((self._scratch / name).read_text())
        return None

    def messages(self) -> str:
        """What nsys printed. The job's own output is not among it."""
        with suppress(OSError):
            return self._log.read_text(errors="replace")
        return ""

    def raise_signals(self) -> None:
        """Raise the signals that arrived for a job that never started."""
        for number in self._forwarded:
            signal.signal(number, signal.SIG_DFL)
        for number in self._signals:
            signal.raise_signal(number)

    def run(self, nsys: list[str], env: dict[str, str]) -> int | None:
        """Return the command's exit status, or None if nsys never started it."""
        for number in self._forwarded:
            signal.signal(number, lambda number, _: self._signals.append(number))
        watched, ours = os.pipe()  # the shim sees this pipe close if the wrapper is killed
        passed = [fcntl.fcntl(fd, fcntl.F_DUPFD, 100) for fd in (0, 1, 2, watched)]
        starter = [sys.executable, "-I", "-S", shim.__file__, str(self._scratch), *map(str, passed)]
        (self._scratch / "command").write_bytes(b"\0".join(map(os.fsencode, self._command)))
        with self._log.open("w") as log:
            try:
                profiler = subprocess.Popen(
                    [*nsys, *starter],
                    env=os.environ | env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    close_fds=False,  # keep those for the shim, and any from an MPI launcher
                    start_new_session=True,  # signals to our group are for the job, not nsys
                )
            except OSError as error:
                log.write(str(error))
                return None
            finally:
                for fd in (*passed, watched):
                    os.close(fd)
        while self._read_number("status") is None and (
            profiler.poll() is None or self._is_running()
        ):
            if pid := self._read_number("pid"):
                while self._signals:
                    with suppress(ProcessLookupError):
                        os.killpg(pid, self._signals.pop(0))
            time.sleep(_POLL_S)
        with suppress(subprocess.TimeoutExpired):
            profiler.wait(_REPORT_TIMEOUT_S)
        os.close(ours)
        status = self._read_number("status")
        return -signal.SIGKILL if status is None and self._read_number("pid") else status

    def _is_running(self) -> bool:
        """Whether the shim holds its lock. If not, clear the command for a late shim."""
        with suppress(OSError), (self._scratch / "command").open("r+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            file.truncate()
        return False
