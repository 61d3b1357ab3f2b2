"""One rank's part in a survey. It imports torch once, and forks a child for each measurement.

The ranks share no communicator. They share only a key-value store, where rank 0 posts each round.
If a pair hangs, its two child processes are killed and the survey continues.
"""

import json
import multiprocessing
import time
import traceback
from datetime import timedelta
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.rendezvous import rendezvous

from rackbook.errors import one_line
from rackbook.launch import processes
from rackbook.launch.rank import Rank
from rackbook.launch.rank.runtime import forks
from rackbook.node_pairs.diagnosis import Pair, Sample
from rackbook.node_pairs.schedule import Schedule, fabrics, rounds_of
from rackbook.node_pairs.spec import Survey
from rackbook.node_pairs.transfer import CORRUPT_DATA, Transfer

_TURN = "waiting for its turn"
# If both ends fail, the higher value is the cause: a crash at one end is an error at the other,
# and an error at one end is a hang at the other.
_HUNG, _RAISED, _DIED, _CORRUPT = range(1, 5)


@forks
def main(rank: Rank, timeout: float, domains: dict[str, str] | None = None, **fields: Any) -> None:
    if rank.world_size < 2:
        rank.record(error="there is only one rank")
        return
    agent = Agent(rank, Survey(**fields), timeout)
    if rank.index == 0:
        Leader(agent, domains or {}).lead()
        return
    for number in count(1):
        if (pairs := agent.fetch(f"round/{number}")[0]) is None:
            break
        agent.take_part(number, pairs)
    agent.post(f"left/{rank.index}", True)


class Agent:
    """Measures one rail of a node. On a single machine, it represents one GPU or process."""

    def __init__(self, rank: Rank, survey: Survey, timeout: float) -> None:
        self.rank, self.survey, self._timeout = rank, survey, timeout
        self._reported = 0.0
        on_one_machine = rank.world_size == rank.per_node
        self.rails = 1 if on_one_machine else rank.per_node
        self._node, self._rail = divmod(rank.index, self.rails)
        rank.progress("the rendezvous with the first node")
        # The notebook's timeout must expire first, because only it can tell which rank hangs.
        stores = rendezvous("env://", rank.index, rank.world_size, timeout=timedelta(days=1))
        self._store = next(stores)[0]
        rank.progress("the wait for the next round")
        local = f"{'GPU' if rank.device.type == 'cuda' else 'rank'} {rank.local_index}"
        self.post(f"name/{rank.index}", local if on_one_machine else rank.host)

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def fetch(self, *keys: str) -> list[Any]:
        return [json.loads(self._store.get(key)) for key in keys]

    def take_part(self, number: int, pairs: list[list[int]]) -> None:
        if not (pair := next((pair for pair in pairs if self._node in pair), None)):
            return
        fork = multiprocessing.get_context("fork")
        ours, theirs = fork.Pipe()
        name = f"pair/{number}/{pair[0]}/{self._rail}"
        child = fork.Process(target=self._measure, args=(name, pair, theirs), daemon=True)
        child.start()
        theirs.close()
        # All rails connect together, but are timed one by one because they may share a port.
        earlier = [f"result/{number}/{node}/{rail}" for rail in range(self._rail) for node in pair]
        result = self._follow(ours, earlier)
        self.post(f"result/{number}/{self._node}/{self._rail}", result)
        if "error" not in result:  # the other end may still be reading from this one
            self.fetch(*(f"result/{number}/{node}/{self._rail}" for node in pair))
        child.kill()
        child.join(3)  # a child that is stuck in a driver cannot be killed
        ours.close()

    def _follow(self, child: Connection, earlier: list[str]) -> dict[str, Any]:
        """Wait for the child's result. If it dies or hangs, return an error instead."""
        doing = "starting"
        try:
            while any(self._poll(child) for _ in range(4)):
                if isinstance(message := child.recv(), dict):
                    return message
                if (doing := message) == _TURN:
                    self.fetch(*earlier)
                    child.send(None)
        except (EOFError, OSError):
            return {"error": f"died while {doing}", "weight": _DIED}
        return {"error": f"hung for {self._timeout:g} s while {doing}", "weight": _HUNG}

    def _poll(self, child: Connection) -> bool:
        """Wait up to a quarter of the timeout. Report progress, so this rank does not look hung."""
        if time.monotonic() - self._reported > self._timeout / 4:
            self.rank.progress("the measurement of a pair")
            self._reported = time.monotonic()
        return child.poll(self._timeout / 4)

    def _measure(self, name: str, pair: list[int], parent: Connection) -> None:
        processes.die_with_parent()
        try:
            transfer = Transfer(name, pair.index(self._node), self.rank.device, parent.send)
            parent.send(_TURN)
            parent.recv()
            parent.send(transfer.measure(self.survey))
        except Exception as error:
            traceback.print_exc()
            cause = one_line(error)[:300]
            weight = _CORRUPT if cause == CORRUPT_DATA else _RAISED
            parent.send({"error": f"failed: {cause}", "weight": weight})
        parent.recv()  # until it is killed


class Leader:
    """Rank 0 also posts the rounds, and records their results."""

    def __init__(self, agent: Agent, domains: dict[str, str]) -> None:
        self._agent, self._rank, self._number = agent, agent.rank, 0
        self._fabrics = fabrics(domains)
        firsts = range(0, self._rank.world_size, agent.rails)
        self._names: list[str] = agent.fetch(*(f"name/{index}" for index in firsts))
        self._positions = {name: position for position, name in enumerate(self._names)}

    def lead(self) -> None:
        survey = self._agent.survey
        for can_pair in self._fabrics:
            schedule = Schedule(self._names, survey.tolerance, self._rank.seed, can_pair)
            schedule.follow(survey.mode, self._measure)
        self._agent.post(f"round/{self._number + 1}", None)
        self._agent.fetch(*(f"left/{index}" for index in range(1, self._rank.world_size)))

    def _measure(self, pairs: list[Pair], alone: bool) -> list[Sample]:
        agent, rounds = self._agent, rounds_of(len(self._names), self._agent.survey.mode)
        rounds *= len(self._fabrics)
        self._number += 1
        doing = (
            f"the retest of {'–'.join(pairs[0])}" if alone else f"round {self._number} of {rounds}"
        )
        self._rank.progress(doing, min(self._number - 1, rounds) / (rounds + 1))
        positions = [[self._positions[name] for name in pair] for pair in pairs]
        agent.post(f"round/{self._number}", positions)
        agent.take_part(self._number, positions)
        return [self._record(pair, rail, alone) for pair in pairs for rail in range(agent.rails)]

    def _record(self, pair: Pair, rail: int, alone: bool) -> Sample:
        keys = (f"result/{self._number}/{self._positions[name]}/{rail}" for name in pair)
        a, b = self._agent.fetch(*keys)
        where = {"round": self._number, "alone": alone, "node_a": pair[0], "node_b": pair[1]}
        if "error" in a or "error" in b:
            name, end = max(zip(pair, (a, b), strict=True), key=lambda e: e[1].get("weight", 0))
            who = "both ends" if a == b else name
            corrupt = end["weight"] == _CORRUPT
            self._rank.record(**where, rail=rail, error=f"{who} {end['error']}", corrupt=corrupt)
            return Sample(pair, rail, None, alone, corrupt=corrupt)
        rates = {"a_to_b_gb_s": a["gb_s"], "b_to_a_gb_s": b["gb_s"]}
        spread = min(a, b, key=lambda end: end["gb_s"])["spread"]
        self._rank.record(**where, rail=rail, **rates, latency_us=a["latency_us"], spread=spread)
        return Sample(pair, rail, min(rates.values()), alone, spread)
