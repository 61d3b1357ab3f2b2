"""Progress and time left: a bar in a terminal and in JupyterLab, and plain lines in a log."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TextIO

from tqdm import tqdm

# `rackbook run` lends the kernel its own standard error, which keeps progress out of the report.
STREAM_VARIABLE = "RACKBOOK_PROGRESS_FD"

_LINE_EVERY_S = 10
_STEPS = 1000
_BAR = "{desc} {percentage:3.0f}% |{bar:20}| {remaining} left{postfix}"


@cache
def _lent() -> TextIO | None:
    descriptor = os.environ.pop(STREAM_VARIABLE, None)
    return os.fdopen(int(descriptor), "w", errors="replace") if descriptor else None


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal or a full log must not end a measurement
        print(text, file=_lent() or sys.stderr, flush=True)


def has_audience() -> bool:
    """Whether a user is working in this kernel, as shown by a front end that accepts input."""
    ipython = sys.modules.get("IPython")
    kernel = getattr(ipython and ipython.get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


class Progress:
    def __init__(self, title: str) -> None:
        stream = _lent() or sys.stderr
        self._title, self._began, self._said = title, time.monotonic(), -float("inf")
        self._bar = None
        if stream.isatty() or has_audience():
            self._bar = tqdm(
                desc=title,
                total=_STEPS,
                file=stream,
                bar_format=_BAR,
                dynamic_ncols=stream.isatty(),
                smoothing=0,
                miniters=0,
                leave=False,
            )

    def update(self, doing: str, done: float) -> None:
        """`done` is the fraction of all the work, from 0 to 1."""
        now, done = time.monotonic(), min(1, max(0, done))
        if self._bar is not None:
            self._bar.set_postfix_str(doing, refresh=False)
            self._bar.update(round(done * _STEPS) - self._bar.n)
        elif now - self._said >= _LINE_EVERY_S:
            left = tqdm.format_interval((now - self._began) * (1 - done) / done) if done else ""
            say(f"{self._title}: {done:.0%}, {left and f'{left} left, '}{doing}")
            self._said = now

    def part(self, launch: int, launches: int) -> Callable[[str, float], None]:
        """`update` for one of several equal launches."""
        return lambda doing, done: self.update(
            f"launch {launch + 1} of {launches}, {doing}", (launch + done) / launches
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
