"""What the benchmark scripts share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[1]
RACKBOOK = [sys.executable, "-m", "rackbook"]


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def cost(*commands: Sequence[object], cwd: str | None = None) -> Cost:
    """The wall time of the commands in turn, and the memory of the largest process."""
    start, peak = time.perf_counter(), 0.0
    for command in commands:
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"this failed: {command}")
        peak = max(peak, usage.ru_maxrss * 1024 / 1e6)
    return Cost(time.perf_counter() - start, peak)


def on_four_nodes(testbed: str, *arguments: str) -> list[str]:
    """A rackbook command for a test bed. That of Kubernetes needs its kubeconfig to be active."""
    command = [*RACKBOOK, *arguments, "--nodes", "4"]
    if "slurm" in Path(testbed).name:
        return [testbed, "run", *command, "--slurm", "--wait"]
    # Stand-in nodes pull no image, so their ranks use this Python.
    return [*command, "--kubernetes", "--image", "torch", "-p", f"python={sys.executable}"]


def interleaved(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender once a round, in an order that turns around every time."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results
