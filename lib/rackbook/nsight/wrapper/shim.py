"""The script that nsys starts: `shim.py FOLDER STDIN STDOUT STDERR WATCHED`. See process.py."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

SIGNALS: list[int] = [
    getattr(signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
]


def main(folder: Path, stdin: int, stdout: int, stderr: int, watched: int) -> None:
    # The scheduler signals every process of a step, and this one must outlive the job.
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    for descriptor in (stdin, stdout, stderr, watched):
        os.set_inheritable(descriptor, False)
    with (folder / "command").open("rb") as command:
        fcntl.flock(command, fcntl.LOCK_EX)
        job = subprocess.Popen(
            command.read().split(b"\0"),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # MPI's launchers pass a socket this way
            preexec_fn=os.setpgrp,
        )

        def end_with_wrapper() -> None:
            os.read(watched, 1)
            if job.returncode is None:
                os.killpg(job.pid, signal.SIGKILL)

        threading.Thread(target=end_with_wrapper, daemon=True).start()
        try:
            (folder / "pid").write_text(str(job.pid))
        finally:
            status = job.wait()
        (folder / "status").write_text(str(status))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
