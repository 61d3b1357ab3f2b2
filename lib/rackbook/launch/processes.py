"""Child processes that never outlive their parent."""

import ctypes
import os
import resource
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rackbook.errors import Error

Process = subprocess.Popen[bytes]

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0


def die_with_parent(how: int = signal.SIGKILL) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(how))


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that it can still be found."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def allow_many_sockets() -> None:
    """Raise this process's limit on open files, which is often 1,024."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def spawn(
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    gentle: bool = False,
    output: IO[bytes] | int = subprocess.PIPE,
) -> Process:
    """Start a command in a session of its own, with both of its outputs on one pipe or file.

    A `gentle` one, such as srun, has remote work to cancel when its parent dies.
    """
    process = None
    try:
        with _interrupts_held():
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: die_with_parent(signal.SIGTERM if gentle else signal.SIGKILL),
            )
    except OSError as error:
        raise Error(f"cannot start {command[0]}: {error.strerror}. Check its path.") from None
    except KeyboardInterrupt:
        stop([process] if process else [])
        raise
    return process


def spawn_ranks(
    command: Sequence[str], env: Mapping[str, str], first: int, per_node: int, nodes: int
) -> dict[Process, int]:
    """Start one node's ranks, numbered from `first`, with the variables that torchrun would set."""
    started = {}
    try:
        for local in range(per_node):
            place = {"RANK": first + local, "LOCAL_RANK": local}
            place |= {"WORLD_SIZE": per_node * nodes, "LOCAL_WORLD_SIZE": per_node}
            variables = {**env, **{name: str(value) for name, value in place.items()}}
            started[spawn(command, variables)] = first + local
    except BaseException:
        stop(started)
        raise
    return started


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Run signal handlers after the block: Python drops what they raise inside fork's hooks."""
    came: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other runs handlers
        for how in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(how)):
                handlers[how] = signal.signal(how, lambda number, _: came.append(number))
    try:
        yield
    finally:
        for how, handler in handlers.items():
            signal.signal(how, handler)
        for number in came:
            signal.raise_signal(number)


def lines(processes: Collection[Process]) -> Iterator[list[str]]:
    """The lines that have come, several times a second, even when there are none."""
    with selectors.DefaultSelector() as selector:
        for process in processes:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, (process, bytearray()))
        while True:
            batch: list[str] = []
            for key, _ in selector.select(timeout=0.1):
                process, unread = key.data
                data = os.read(key.fd, 1 << 20)
                if not data:
                    selector.unregister(key.fileobj)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
                unread += data or b"\n" * bool(unread)
                *whole, unread[:] = unread.split(b"\n")
                batch += [line.decode(errors="replace") for line in whole]
            yield batch


def output(process: Process) -> Iterator[list[str]]:
    """One process's `lines`, until it has exited and its last ones have been read."""
    has_exited = False
    for batch in lines([process]):
        if has_exited and not batch:
            return
        has_exited = process.poll() is not None
        yield batch


def stop(processes: Collection[Process]) -> None:
    """End the processes and their children, first with SIGTERM and then with SIGKILL."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, how)
                os.killpg(process.pid, signal.SIGCONT)
        # A process that is stuck in a driver cannot be killed, so this wait too has an end.
        deadline = time.monotonic() + 3
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    for process in processes:
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed (signal {-status}, {signal.strsignal(-status)})".replace(", Killed", "")


def last_line(log: Path) -> str:
    """The last line of a log, or nothing if it cannot be read."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return ""
