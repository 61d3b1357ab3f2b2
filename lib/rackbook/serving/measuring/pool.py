"""Starting the client processes and sending them tasks."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import orjson

from rackbook.errors import Error
from rackbook.launch import processes
from rackbook.serving.spec import Load
from rackbook.serving.worker.endpoint import Endpoint
from rackbook.serving.worker.prompts import Prompts

Row = dict[str, Any]

_START_S = 300  # for Python to load from a busy shared file system


class Clients:
    """A pool of new client processes. They run on this machine, so they share one clock."""

    def __init__(self, number: int, timeout: float) -> None:
        command = [sys.executable, "-P", "-m", "rackbook.serving.worker"]
        self.timeout = timeout
        self._workers = [processes.spawn(command, os.environ) for _ in range(number)]
        self._lines = processes.lines(self._workers)

    def close(self) -> None:
        processes.stop(self._workers)

    def prepare(self, prompts: Prompts) -> None:
        """Wait until every process has started and has read the prompts."""
        self._ask([{"prompts": prompts}] * len(self._workers), grace_s=_START_S)

    def models(self, endpoint: Endpoint) -> Row:
        return self._ask([{"endpoint": endpoint}], grace_s=_START_S)[0]

    def run(
        self,
        endpoint: Endpoint,
        prompts: Prompts,
        load: Load,
        numbers: range,
        on_rows: Callable[[list[Row]], object],
        *,
        gap: float = 0,
        seed: str = "",
    ) -> Row:
        """Send the prompts with these `numbers`.

        Returns the highest CPU use and lag of a process, and the times of the server's refusals.
        Users start `gap` seconds apart. `seed` sets the arrival times of an open loop.
        """
        sharing = min(len(self._workers), load.concurrency or len(numbers), len(numbers))
        task = load._asdict() | {
            "endpoint": endpoint,
            "prompts": prompts,
            "first": numbers.start,
            "requests": len(numbers),
            "start": time.monotonic() + 0.02,
            "gap": gap,
            "seed": seed,
            "processes": sharing,
        }
        shares = self._ask([task | {"process": n} for n in range(sharing)], on_rows)
        worst = {f"client_{name}": max(s[name] for s in shares) for name in ("cpu", "lag_ms")}
        return worst | {"refused_at": [time for share in shares for time in share["refused_at"]]}

    def _ask(
        self,
        tasks: Sequence[Row],
        on_rows: Callable[[list[Row]], object] = len,
        grace_s: float = 30,
    ) -> list[Row]:
        # Tasks hold the API key, so they go through a pipe. Any user can read a command line.
        for worker, task in zip(self._workers, tasks, strict=False):
            assert worker.stdin
            with suppress(BrokenPipeError):
                worker.stdin.write(orjson.dumps(task | {"timeout": self.timeout}) + b"\n")
                worker.stdin.flush()
        answers: list[Row] = []
        heard, said = time.monotonic(), ""
        while len(answers) < len(tasks):
            lines = next(self._lines)
            for line in lines:
                heard = time.monotonic()
                if line.startswith('{"rows":'):
                    on_rows(orjson.loads(line)["rows"])
                elif line.startswith('{"done":'):
                    answers.append(orjson.loads(line)["done"])
                else:
                    said = line
            ended = [worker.returncode for worker in self._workers if worker.poll() is not None]
            if ended:
                raise Error(f"a client process {processes.describe_exit(ended[0])}. {said}".strip())
            if time.monotonic() - heard > grace_s + self.timeout:
                raise Error("the client processes stopped responding. Check this machine's load.")
        return answers
