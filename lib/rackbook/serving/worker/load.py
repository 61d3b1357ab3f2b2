"""Sending one process's share of a point's requests, in a closed or an open loop."""

import asyncio
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from time import monotonic, process_time
from typing import Any

from rackbook.serving.worker.client import Client, Row
from rackbook.serving.worker.prompts import Prompts

_TICK_S = 0.02
_TICKS_PER_REPORT = 10
_BACKOFF_S, _DOUBLINGS = 0.25, 5  # a refused user waits 0.25 s at first, and up to 8 s
_MAX_REFUSED = 4  # failures in a row, before a server counts as closed to us


def arrivals(rate: float, requests: int, seed: str) -> list[float]:
    """Poisson arrival times from 0, scaled so that even a short run has the requested rate."""
    generator = random.Random(seed)
    *times, span = accumulate((generator.expovariate(1) for _ in range(requests)), initial=0.0)
    return [time * requests / rate / span for time in times]


class LoadGenerator:
    """Runs a `task` from `pool.Clients.run`, and passes the finished requests to `report`."""

    def __init__(self, client: Client, task: dict[str, Any], report: Callable[[Row], None]) -> None:
        self._client, self._task, self._report = client, task, report
        self._prompts = Prompts(**task["prompts"])
        self._turns: deque[int] = deque()  # the requests that no user has taken yet
        self._no_turns = asyncio.Event()
        self._unreported: list[Row] = []
        self._in_flight = self._finished = self._failed = self._refused_in_a_row = 0
        self._refused_at: list[float] = []
        self._served_at = self._quiet_until = task["start"]
        self._given_up = False
        self._waited = 0.0

    async def run(self) -> Row:
        began, cpu = monotonic(), process_time()
        watch = asyncio.create_task(self._watch())
        await (self._open_loop() if self._task["rate"] else self._closed_loop())
        seconds = monotonic() - began
        totals = {"cpu": (process_time() - cpu) / seconds, "lag_ms": self._waited / seconds * 1e3}
        await _sleep_until(self._quiet_until)  # Retry-After also applies to the next point
        watch.cancel()
        self._report({"rows": self._unreported})
        return totals | {"refused_at": self._refused_at}

    def _is_mine(self, number: int) -> bool:
        return bool(number % self._task["processes"] == self._task["process"])

    async def _open_loop(self) -> None:
        """Arrivals are independent users, so a refused request has failed and delays no other."""

        async def arrive(turn: int, due: float) -> None:
            self._record(await self._send(turn, due))

        task = self._task
        async with asyncio.TaskGroup() as in_flight:
            for turn, offset in enumerate(arrivals(task["rate"], task["requests"], task["seed"])):
                if self._is_mine(turn) and not self._given_up:
                    await _sleep_until(due := task["start"] + offset)
                    in_flight.create_task(arrive(turn, due))

    async def _closed_loop(self) -> None:
        users, task = self._task["concurrency"], self._task
        self._turns.extend(turn for turn in range(task["requests"]) if self._is_mine(turn % users))
        mine = filter(self._is_mine, range(min(users, task["requests"])))
        await asyncio.gather(*(self._user(task["start"] + n * task["gap"]) for n in mine))

    async def _user(self, start: float) -> None:
        await asyncio.sleep(start - monotonic())
        refusals = 0
        while self._turns:
            turn = self._turns.popleft()
            if not self._turns:
                self._no_turns.set()
            row = await self._send(turn)
            if "retry_after_s" not in row:
                refusals = 0
                self._record(row)
                continue
            if self._is_full(row):  # the request stays in the budget, for any user to send
                self._turns.appendleft(turn)
                self._no_turns.clear()
            else:
                self._record(row)
                self._refused_in_a_row += 1
                is_closed = self._refused_in_a_row >= _MAX_REFUSED and self._is_mostly_failing()
                if is_closed or self._is_out_of_time(row):
                    self._give_up()
            # Random waits keep the users that were refused together from returning together.
            backoff = _BACKOFF_S * 2 ** min(refusals, _DOUBLINGS) * random.uniform(1, 1.5)
            refusals += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(row["retry_after_s"] + backoff):
                    await self._no_turns.wait()

    def _is_full(self, refused: Row) -> bool:
        """Whether our other users, in this process or in another, can explain a refusal."""
        has_others = self._in_flight > 0 or self._task["processes"] > 1
        return has_others and not (self._given_up or self._is_out_of_time(refused))

    def _is_out_of_time(self, refused: Row) -> bool:
        """Whether waiting would leave this process with no response for longer than `timeout`."""
        idle_s = 0 if self._in_flight else monotonic() - self._served_at
        return bool(idle_s + refused["retry_after_s"] > self._task["timeout"])

    def _is_mostly_failing(self) -> bool:
        return 2 * self._failed > self._finished

    def _give_up(self) -> None:
        self._given_up = True
        self._turns.clear()
        self._no_turns.set()

    async def _send(self, turn: int, due: float | None = None) -> Row:
        index = self._task["first"] + turn
        self._in_flight += 1
        row = await self._client.send(self._prompts.make(index), due)
        self._in_flight -= 1
        if "retry_after_s" in row:
            self._refused_at.append(row["end_s"])
            if row["retry_after_s"] <= self._task["timeout"]:
                self._quiet_until = max(self._quiet_until, row["end_s"] + row["retry_after_s"])
        elif "error" not in row:
            self._served_at, self._refused_in_a_row = row["end_s"], 0
        return row | {"request": index}

    def _record(self, row: Row) -> None:
        self._unreported.append(row)
        self._finished += 1
        self._failed += "error" in row
        # Stop early if the server hangs. Each further request would wait for the full timeout.
        if row.get("error") == "timeout" and self._is_mostly_failing():
            self._give_up()

    async def _watch(self) -> None:
        """Report finished requests, and measure the event loop's lag, which also delays tokens."""
        while True:
            for _ in range(_TICKS_PER_REPORT):
                before = monotonic()
                await asyncio.sleep(_TICK_S)
                slept = monotonic() - before
                self._waited += max(0, slept - _TICK_S) * slept
            self._report({"rows": self._unreported})
            self._unreported = []


async def _sleep_until(time: float) -> None:
    while (wait := time - monotonic()) > 0:  # the loop's timers may fire early
        await asyncio.sleep(wait)
