"""Synchronizing the replicas of one node, and pinning them to cores. Each replica is a rank."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rackbook.errors import UsageError
from rackbook.launch.rank import Rank, hardware
from rackbook.prose import listing
from rackbook.qebc.workload import MAX_CPUS, Load


class Replicas:
    """A barrier in shared memory. Gloo is not used, because its threads disturb timed calls."""

    def __init__(self, rank: Rank, run_id: str, pinned: str | Sequence[int] | None) -> None:
        self.index, self._pinned = rank.local_index, pinned
        folder = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path(tempfile.gettempdir())
        path = folder / f"rackbook-{run_id}-{rank.launch}-{rank.host}"
        shape = (rank.per_node, 1 + MAX_CPUS)  # per replica: its step, and one flag per core
        try:
            with path.open("a+b") as file:
                file.truncate(8 * shape[0] * shape[1])
                shared = np.memmap(file, np.int64, "r+", shape=shape)
            self._steps, cores = shared[:, 0], shared[:, 1:]
            cores[self.index, hardware.cpus()] = 1
            self.barrier(1)
        finally:
            path.unlink(missing_ok=True)
        # The scheduler may bind each rank to some cores. A replica can use those of all ranks.
        self.cores: Sequence[int] = np.flatnonzero(cores.any(axis=0)).tolist()
        if pinned and not isinstance(pinned, str):
            if foreign := [core for core in pinned if core not in self.cores]:
                raise UsageError(
                    f"cores: this job cannot use {listing(foreign)}. Use {listing(self.cores)}."
                )
            self.cores = pinned

    def barrier(
        self,
        step: int,
        among: int | None = None,
        meanwhile: Callable[[], object] = lambda: time.sleep(0.02),
    ) -> None:
        """Wait until the first `among` replicas, or all, have reached or passed this step."""
        self._steps[self.index] = step
        while self._steps[:among].min() < step:
            meanwhile()

    def pin(self, load: Load) -> None:
        first = self.index * load.threads
        own = self.cores[first : first + load.threads] if self._pinned else self.cores
        for thread in Path("/proc/self/task").glob("*"):  # includes the running OpenMP threads
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), own)
