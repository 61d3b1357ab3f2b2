"""The replicas on one node: their cores, and keeping them in step. Each is a rank."""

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
from rackbook.qebc.spec import MAX_CPUS, Load


class Replicas:
    """They meet over a page of shared memory. Gloo's threads would wake inside a timed call."""

    def __init__(self, rank: Rank, meeting: str, pinned: str | Sequence[int] | None) -> None:
        self.index, self._pinned = rank.local_index, pinned
        folder = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path(tempfile.gettempdir())
        path = folder / f"rackbook-{meeting}-{rank.launch}-{rank.host}"
        shape = (rank.per_node, 1 + MAX_CPUS)  # a replica's step, and whether it has each core
        try:
            with path.open("a+b") as file:
                file.truncate(8 * shape[0] * shape[1])
                shared = np.memmap(file, np.int64, "r+", shape=shape)
            self._steps, cores = shared[:, 0], shared[:, 1:]
            cores[self.index, hardware.cpus()] = 1
            self.meet(1)
        finally:
            path.unlink(missing_ok=True)
        # Slurm binds each rank to its share of the node. One replica alone may use all of them.
        self.cores: Sequence[int] = np.flatnonzero(cores.any(axis=0)).tolist()
        if pinned and not isinstance(pinned, str):
            if foreign := [core for core in pinned if core not in self.cores]:
                raise UsageError(
                    f"cores: this job may not use {listing(foreign)}. It has {listing(self.cores)}."
                )
            self.cores = pinned

    def meet(
        self,
        step: int,
        among: int | None = None,
        meanwhile: Callable[[], object] = lambda: time.sleep(0.02),
    ) -> None:
        """Wait until the first `among` replicas, or all, have come to this step or gone past it."""
        self._steps[self.index] = step
        while self._steps[:among].min() < step:
            meanwhile()

    def take_cores(self, load: Load) -> None:
        first = self.index * load.threads
        own = self.cores[first : first + load.threads] if self._pinned else self.cores
        for thread in Path("/proc/self/task").glob("*"):  # OpenMP's are already running
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), own)
