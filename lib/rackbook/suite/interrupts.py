"""Treating Ctrl-C, SIGTERM and a job's time limit as one request to stop."""

import signal
from collections.abc import Callable
from typing import Any

from rackbook.launch.slurm import queue
from rackbook.record.result import Status

GRACE_S = 20  # for a notebook to plot what it has; schedulers usually send SIGKILL after 30 s

_CAUSES = {
    signal.SIGINT: "interrupted by Ctrl-C.",
    signal.SIGTERM: "interrupted by SIGTERM.",
    signal.SIGHUP: "interrupted, because the terminal closed.",
    signal.SIGUSR2: "interrupted, because the run was stopped.",
    signal.SIGUSR1: queue.TIME_IS_UP,
}


class Interrupts:
    """The first signal calls `on_stop`. A second Ctrl-C, or the end of the grace, `on_kill`."""

    def __init__(self) -> None:
        self.status: Status = "interrupted"
        self.cause: str | None = None
        self.on_stop: Callable[[], object] = lambda: None
        self.on_kill: Callable[[], object] = lambda: None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        for number in (*_CAUSES, signal.SIGALRM):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        signal.alarm(0)
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self.cause is None:
            self.cause = _CAUSES.get(signal.Signals(number), "interrupted by a signal.")
            if number == signal.SIGTERM:
                self.status, self.cause = queue.why_ending() or (self.status, self.cause)
            signal.alarm(GRACE_S)
            self.on_stop()
        elif number in (signal.SIGINT, signal.SIGALRM):
            self.on_kill()
