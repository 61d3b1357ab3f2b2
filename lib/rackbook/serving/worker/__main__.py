"""The client process: it reads tasks from stdin, sends its share of the load, and prints results.

Tasks and results are JSON, one per line. The process does no other work while tokens arrive.
"""

import asyncio
import gc
import random
import sys
from collections.abc import Iterator
from itertools import accumulate
from time import monotonic, process_time
from typing import Any

import orjson
import uvloop

from rackbook.launch import processes
from rackbook.serving.worker.client import Client, Row
from rackbook.serving.worker.endpoint import Endpoint
from rackbook.serving.worker.prompts import Prompts

_TICK_S = 0.02
_TICKS_PER_REPORT = 10


def arrivals(rate: float, requests: int, seed: str) -> list[float]:
    """Poisson arrival times from 0, scaled so that even a short run has the requested rate."""
    generator = random.Random(seed)
    *times, span = accumulate((generator.expovariate(1) for _ in range(requests)), initial=0.0)
    return [time * requests / rate / span for time in times]


class LoadGenerator:
    """Sends this process's share of a point's requests. `pool.Clients.run` creates `task`."""

    def __init__(self, client: Client, task: dict[str, Any]) -> None:
        self._client, self._task = client, task
        self._prompts = Prompts(**task["prompts"])
        self._unreported: list[Row] = []
        self._finished = self._failed = 0
        self._given_up = False
        self._waited = 0.0

    async def run(self) -> Row:
        began, cpu = monotonic(), process_time()
        watch = asyncio.create_task(self._watch())
        await (self._open_loop() if self._task["rate"] else self._closed_loop())
        watch.cancel()
        _report({"rows": self._unreported})
        seconds = monotonic() - began
        return {"cpu": (process_time() - cpu) / seconds, "lag_ms": self._waited / seconds * 1e3}

    def _is_mine(self, number: int) -> bool:
        return bool(number % self._task["processes"] == self._task["process"])

    async def _closed_loop(self) -> None:
        users, task = self._task["concurrency"], self._task
        turns = (turn for turn in range(task["requests"]) if self._is_mine(turn % users))
        mine = filter(self._is_mine, range(min(users, task["requests"])))
        await asyncio.gather(*(self._user(task["start"] + n * task["gap"], turns) for n in mine))

    async def _user(self, start: float, turns: Iterator[int]) -> None:
        await asyncio.sleep(start - monotonic())
        while not self._given_up and (turn := next(turns, None)) is not None:
            await self._send(turn)

    async def _open_loop(self) -> None:
        task = self._task
        async with asyncio.TaskGroup() as in_flight:
            for turn, offset in enumerate(arrivals(task["rate"], task["requests"], task["seed"])):
                if self._is_mine(turn) and not self._given_up:
                    due = task["start"] + offset
                    while (wait := due - monotonic()) > 0:  # the loop's timers may fire early
                        await asyncio.sleep(wait)
                    in_flight.create_task(self._send(turn, due))

    async def _send(self, turn: int, due: float | None = None) -> None:
        index = self._task["first"] + turn
        row = await self._client.send(self._prompts.make(index), due)
        self._unreported.append(row | {"request": index})
        self._finished += 1
        self._failed += "error" in row
        # Stop early if the server hangs. Each further request would wait for the full timeout.
        self._given_up |= row.get("error") == "timeout" and 2 * self._failed > self._finished

    async def _watch(self) -> None:
        """Report finished requests, and measure the event loop's lag, which also delays tokens."""
        while True:
            for _ in range(_TICKS_PER_REPORT):
                before = monotonic()
                await asyncio.sleep(_TICK_S)
                slept = monotonic() - before
                self._waited += max(0, slept - _TICK_S) * slept
            _report({"rows": self._unreported})
            self._unreported = []


def _report(message: Row) -> None:
    sys.stdout.buffer.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))
    sys.stdout.buffer.flush()


async def _serve() -> None:
    clients: dict[tuple[str, bool], Client] = {}
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        task = orjson.loads(line)
        if "endpoint" not in task:  # a request to load the prompts
            Prompts(**task["prompts"]).make(0)
            gc.freeze()
            _report({"done": {}})
            continue
        endpoint = Endpoint(**task["endpoint"])
        if (key := (endpoint.name, endpoint.keep_alive)) not in clients:
            clients[key] = Client(endpoint, task["timeout"])
        client = clients[key]
        client.endpoint = endpoint
        work = LoadGenerator(client, task).run() if "requests" in task else client.models()
        _report({"done": await work})


if __name__ == "__main__":
    processes.allow_many_sockets()
    uvloop.run(_serve())
