"""One rank's part in the test. The ranks agree on a start time, and then do not communicate."""

import json
import random
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from statistics import median
from typing import Any

import torch
from torch.distributed.rendezvous import rendezvous

from rackbook.errors import one_line
from rackbook.launch.rank import Rank, hardware
from rackbook.node_health.inspection import Snapshot, inspect_node
from rackbook.node_health.worker import load
from rackbook.node_health.worker.storage import measure_folder

_GEMM_SHARE = 0.8  # of each round; the rest goes to memory copies
_SHORTEST_TURN_S = 0.04
_HOST_COPY_TURN_S = 0.5


def main(
    rank: Rank, seconds: float, rounds: int, storage: str | None = None, storage_bytes: int = 0
) -> None:
    machine = Machine(rank)
    rank.takes_turns = rank.device.type == "cpu" and machine.ranks > 1
    if rank.takes_turns:
        torch.set_num_threads(1)
    inspects = rank.local_index == 0
    if inspects:
        _record_snapshot(rank, inspect_node(rank.host, "before"))
    if storage:
        machine.wait_for_turn()
        if inspects:
            speeds = measure_folder(storage, storage_bytes, Progress(rank, "the storage test"))
            rank.record(kind="storage", **speeds)
        machine.end_turn()

    under_load: Future[Snapshot] | None = None
    try:
        test = DeviceTest(rank, machine)
        for number, sample in enumerate(test.run(seconds, rounds)):
            rank.record(kind="round", round=number, **sample)
            rank.progress("the load", (number + 1) / rounds)
            if inspects and number == rounds // 2 and rank.device.type == "cuda":
                under_load = ThreadPoolExecutor(1).submit(inspect_node, rank.host, "load")
    except RuntimeError as error:  # one broken GPU must not end the test of the others
        traceback.print_exc()
        rank.record(kind="error", error=one_line(error)[:200])
        machine.start_time()
    if under_load:
        _record_snapshot(rank, under_load.result())
    if inspects:
        _record_snapshot(rank, inspect_node(rank.host, "after"))
    machine.leave()


def _record_snapshot(rank: Rank, snapshot: Snapshot) -> None:
    rank.record(kind="snapshot", snapshot=json.dumps(vars(snapshot)))


class Progress:
    """Call it often during a long step. It reports progress at most once per second."""

    def __init__(self, rank: Rank, doing: str) -> None:
        self._rank, self._doing, self._last = rank, doing, 0.0

    def __call__(self) -> None:
        if time.monotonic() - self._last > 1:
            self._rank.progress(self._doing)
            self._last = time.monotonic()


class Machine:
    """The ranks that run on one Linux kernel. Nodes that are containers may share a machine."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._start = rank, 0.0
        rank.progress("the rendezvous with the first node")
        # The notebook's timeout must expire first, because only it can tell which rank hangs.
        stores = rendezvous("env://", rank.index, rank.world_size, timeout=timedelta(days=1))
        self._store = next(stores)[0]
        self._name = hardware.machine_id() or rank.host
        self.position: int = self._store.add(self._name, 1) - 1
        self._arrive("counted")
        self._store.wait(["counted"])
        self.ranks: int = self._store.add(self._name, 0)

    def _arrive(self, barrier: str) -> None:
        if self._store.add(f"{barrier}/count", 1) == self._rank.world_size:
            self._store.set(barrier, "")

    def wait_for_turn(self) -> None:
        if self.position:
            self._store.wait([f"{self._name}/{self.position - 1}"])

    def end_turn(self) -> None:
        self._store.set(f"{self._name}/{self.position}", "")

    def start_time(self) -> float:
        """Wait until every rank is ready, and return a time that this machine's ranks agree on."""
        if not self._start:
            self._rank.progress("the wait for the other ranks")
            self._arrive("ready")
            self._store.wait(["ready"])
            proposal = str(time.time() + 0.1)
            self._start = float(self._store.compare_set(f"{self._name}/start", "", proposal))
            self._arrive("started")
        return self._start

    def leave(self) -> None:
        if self._rank.index == 0:  # it hosts the store, which the others may still be reading
            self._store.wait(["started"])


class DeviceTest:
    """Measures one device in rounds of matrix multiplication and memory copies."""

    def __init__(self, rank: Rank, machine: Machine) -> None:
        self._rank, self._machine, self._progress = rank, machine, Progress(rank, "the load")
        rank.progress("the preparation of the load")
        rank.record(kind="device", **_describe(rank))
        self._gemm, self._memory = load.gemm(rank.device, rank.seed), load.memory_copy(rank.device)
        self._host_copies = load.host_copies(rank.device) if rank.device.type == "cuda" else {}
        self._digest = self._gemm.digest()

    def run(self, seconds: float, rounds: int) -> Iterator[dict[str, Any]]:
        start = self._machine.start_time()
        copies = self._measure_host_copies(start) if self._host_copies else {}
        samples = self._in_turns if self._rank.takes_turns else self._continuously
        kernels = [self._gemm, self._memory, *self._host_copies.values()]
        for sample in samples(seconds, rounds):
            wrong = sum(kernel.wrong for kernel in kernels)
            yield sample | copies | {"wrong": wrong, "digest": self._digest}

    def _measure_host_copies(self, start: float) -> dict[str, float]:
        """One GPU of a node at a time, because neighbours often share a PCIe switch."""
        _sleep_until(start + self._machine.position * _HOST_COPY_TURN_S)
        rates = {
            name: kernel.work / median(kernel.run().time_us for _ in range(3)) * 1e6
            for name, kernel in self._host_copies.items()
        }
        _sleep_until(start + self._machine.ranks * _HOST_COPY_TURN_S)
        return rates

    def _continuously(self, seconds: float, rounds: int) -> Iterator[dict[str, float]]:
        begin = time.time()
        for _ in range(rounds):
            start = time.time()
            rates = self._round(start, seconds / rounds)
            yield rates | {"elapsed_s": time.time() - begin, "round_s": time.time() - start}

    def _in_turns(self, seconds: float, rounds: int) -> Iterator[dict[str, float]]:
        """Turns are fixed on the clock, so a rank that is stopped loses work and delays nobody.

        Waiting for a core that another program holds says nothing about a node that shares its
        cores with the others. A rate is therefore the work per CPU second, multiplied by the
        fraction of the turn in which the rank was running or ready to run.
        """
        begin, ranks = self._machine.start_time(), self._machine.ranks
        length = max(seconds / rounds / ranks, _SHORTEST_TURN_S)
        order = random.Random(self._rank.seed)  # a fixed order could follow a periodic disturbance
        stopped = 0.0  # the fraction of the last turn
        for number in range(rounds):
            place = order.sample(range(ranks), ranks)[self._machine.position]
            start = begin + (number * ranks + place) * length
            backlog_s, absent = max(0, time.time() - start), _absent_s()
            planned_s = max(0, start - time.time())
            time.sleep(planned_s)
            overslept_s, absent = max(0, _absent_s() - absent - planned_s), _absent_s()
            rates = self._round(start, length)
            stopped_s = stopped * backlog_s + overslept_s + _absent_s() - absent
            stopped = min(max(0, stopped_s / (time.time() - start)), 1)
            rates = {name: rate * (1 - stopped) for name, rate in rates.items()}
            yield rates | {"elapsed_s": (number + 1) * ranks * length, "round_s": length}

    def _round(self, start: float, length: float) -> dict[str, float]:
        return {
            "gemm_tflop_s": self._rate(self._gemm, start + _GEMM_SHARE * length),
            "memory_gb_s": self._rate(self._memory, start + length),
        }

    def _rate(self, kernel: load.Kernel, deadline: float) -> float:
        times: list[float] = []
        while not times or time.time() < deadline:
            timing = kernel.run()
            times.append(timing.host_us if self._rank.takes_turns else timing.time_us)
            self._progress()
        return kernel.work * len(times) / sum(times) * 1e6


def _describe(rank: Rank) -> dict[str, Any]:
    """Devices of one `model` are peers. Those of one `build` must also give the same result."""
    about = {"device": rank.local_index, "build": str(torch.__version__)}
    if rank.device.type == "cpu":
        return about | {"model": f"{hardware.cpu_name()} (CPU, threads: {torch.get_num_threads()})"}
    card: Any = torch.cuda.get_device_properties(rank.device)
    about["build"] = f"{torch.__version__}, {card.multi_processor_count} SMs"
    if hasattr(card, "pci_bus_id"):  # with an older torch, the UUID leads to the bus id
        address = (card.pci_domain_id, card.pci_bus_id, card.pci_device_id)
        about["bus_id"] = "{:08X}:{:02X}:{:02X}.0".format(*address)
    return about | {"model": card.name, "uuid": f"GPU-{hardware.gpu(rank.local_index)['uuid']}"}


def _absent_s() -> float:
    """A clock that advances only while this thread is neither on a core nor waiting for one."""
    return time.time() - time.thread_time() - hardware.preempted_s()


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.time()))
