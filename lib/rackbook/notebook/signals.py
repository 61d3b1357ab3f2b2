"""Stopping an unattended kernel cleanly, so that it keeps what it has measured."""

import logging
import signal
import threading
from functools import cache
from typing import Any

from rackbook.launch import processes
from rackbook.notebook.status import RunStatus

_SAVING_S = 60


def stop_on_sigterm(shell: Any, status: RunStatus) -> None:
    """Treat SIGTERM, with which a scheduler ends a job, as an interrupt."""

    def stop(*_: object) -> None:
        # The scheduler and the runner may both send it. The second must not disturb the clean-up.
        if not status.is_stopping and not status.is_closed:
            status.is_stopping = True
            status.fail("interrupted", "interrupted by a signal.")
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    if not status.has_runner:  # plain papermill dies of SIGTERM without telling its kernel
        processes.die_with_parent(signal.SIGTERM)
        _delay_watchdog(shell)


@cache
def _delay_watchdog(shell: Any) -> None:
    """Give the running cell time to save its results after the kernel's parent has died.

    An ipykernel thread exits the process within a second. It logs first, so hold it there.
    """
    idle = threading.Event()
    shell.events.register("pre_run_cell", lambda _: idle.clear())
    shell.events.register("post_run_cell", lambda _: idle.set())

    def hold(record: logging.LogRecord) -> bool:
        if record.module == "parentpoller":
            idle.wait(_SAVING_S)
        return True

    shell.log.addFilter(hold)
