"""Progress messages during long, silent steps, so that they do not count as a hang."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rackbook.launch.rank import Rank

_LONGEST_STEP_S = 1_800


@contextmanager
def heartbeat(rank: Rank, activity: str) -> Iterator[None]:
    finished = threading.Event()

    def report() -> None:
        for _ in range(_LONGEST_STEP_S // 2):
            if finished.wait(2):
                return
            rank.progress(activity)

    rank.progress(activity)
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
