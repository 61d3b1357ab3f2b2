"""Running a worker on one rank, and reporting its progress to the notebook."""

import faulthandler
import json
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rackbook.errors import UsageError, one_line
from rackbook.launch.processes import allow_many_sockets
from rackbook.launch.rank import hardware
from rackbook.launch.rank.meter import Meter
from rackbook.launch.rank.protocol import HEARTBEAT_S, Task, encode
from rackbook.record.folder import Folder, explained
from rackbook.record.json_values import plain
from rackbook.record.provenance import hostname, tuning_variables

if TYPE_CHECKING:
    import torch

Worker = TypeVar("Worker", bound=Callable[..., object])

_LOADER = ("LD_PRELOAD", "LD_LIBRARY_PATH")  # they decide which NCCL is loaded


def _variable(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def forks(worker: Worker) -> Worker:
    """Mark a worker that uses its GPU only in forked children, so that CUDA is left untouched."""
    vars(worker)["forks"] = True
    return worker


class Rank:
    """A worker's first argument. It identifies the rank, times calls and records samples."""

    def __init__(self, task: Task) -> None:
        self.index = _variable("RANK", "SLURM_PROCID", default=0)
        self.local_index = _variable("LOCAL_RANK", "SLURM_LOCALID", default=0)
        self.world_size = _variable("WORLD_SIZE", "SLURM_NTASKS", default=1)
        self.per_node = _variable("LOCAL_WORLD_SIZE", default=task.ranks_per_node)
        self.host = hostname()
        self.launch = task.launch
        self.seed = task.seed
        self.takes_turns = False  # set by a worker whose ranks never work at the same time
        self.task = task
        self._recorded = 0
        self._events = os.dup(1)
        self._sending = threading.Lock()

    @property
    def device(self) -> "torch.device":
        """This rank's GPU, chosen by its local index, or the CPU."""
        import torch

        return torch.device(f"cuda:{self.local_index}" if self.task.device == "cuda" else "cpu")

    def join(self) -> None:
        """Form torch.distributed's world group: NCCL on GPUs, and Gloo on CPUs."""
        import torch.distributed as dist

        self.progress("process group initialization")
        cuda = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            rank=self.index,
            world_size=self.world_size,
            device_id=self.device if cuda else None,
            # The notebook's deadline must come first, because only it can name the rank that hangs.
            timeout=timedelta(seconds=2 * self.task.timeout + 60),
        )

    def time(self, call: Callable[[], object], iterations: int = 20, warmup: int = 5) -> float:
        """The mean time of `call` in microseconds, run back to back on this rank's device."""
        from rackbook.launch.rank.timing import time_calls

        for _ in range(warmup):
            call()
        return time_calls([call] * iterations, self.device).time_us

    def progress(self, doing: str, done: float | None = None) -> None:
        """Report the next step and the fraction of the work done. This restarts the timeout."""
        self._send(kind="progress", doing=doing[:200], done=done)

    def record(self, **sample: Any) -> None:
        """Save one row of samples at once. Call it outside the timed region."""
        if taken := sample.keys() & {"launch", "rank", "host", "complete"}:
            raise UsageError(f"every sample already has the column {min(taken)!r}. Rename yours.")
        row = {"launch": self.launch, "rank": self.index, "host": self.host, **sample}
        path = self.task.samples_of(Folder(Path(self.task.folder)).samples, self.index)
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as samples:
                samples.write(json.dumps(row, default=plain) + "\n")
        self._recorded += 1
        self._send(kind="progress")

    def _send(self, **event: Any) -> None:
        with self._sending:
            for line in encode(self.index, {**event, "at": time.monotonic()}):
                os.write(self._events, line)

    def _beat(self) -> None:
        """Send heartbeats, which identify a frozen rank. Exit when the notebook stops listening."""
        try:
            while True:
                self._send(kind="alive")
                time.sleep(HEARTBEAT_S)
        except OSError:
            os._exit(1)

    def _log_to_file(self) -> None:
        """Keep the original output for events: NCCL alone can write megabytes."""
        path = Folder(Path(self.task.folder)).rank_log(self.index)
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as log:
                log.write(f"== {self.task.worker}, launch {self.launch}, on {self.host}\n")
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        faulthandler.enable()

    def _describe(self, worker: object) -> dict[str, Any]:
        gpu = None
        if self.task.device == "cuda" and not hasattr(worker, "forks"):
            import torch

            torch.cuda.set_device(self.device)
            gpu = hardware.gpu(self.local_index)
        return {"host": self.host, "cpus": hardware.cpu_list(), "gpu": gpu}

    def _work(self) -> None:
        meter = Meter()
        self._log_to_file()
        worker = _load(self.task)
        about = self._describe(worker)
        loader = {name: os.environ[name] for name in _LOADER if name in os.environ}
        self._send(kind="ready", about=about, variables=tuning_variables() | loader)
        returned = plain(worker(self, **self.task.arguments))
        seen = meter.read(about["gpu"] and about["gpu"]["uuid"]) | {"in_turn": self.takes_turns}
        self._send(kind="done", samples=self._recorded, returned=returned, noise=seen)


def _load(task: Task) -> Any:
    if task.source is None:
        module, _, name = task.worker.partition(":")
        return getattr(import_module(module), name)
    scope = {"__name__": "worker"}
    linecache.cache["<notebook>"] = (0, None, task.source.splitlines(True), "<notebook>")
    exec(compile(task.source, "<notebook>", "exec"), scope)
    return scope[task.worker]


def main(argument: str) -> None:
    task = Task(**json.loads(argument))
    # A container's own variables override the job's, so they are set here, before torch loads.
    os.environ.update(task.env)
    allow_many_sockets()  # rank 0 holds a socket per rank, and NCCL holds several per peer
    rank = Rank(task)
    if task.ranks not in (None, rank.world_size):
        rank._send(kind="unnumbered", world_size=rank.world_size)
        sys.exit(1)
    threading.Thread(target=rank._beat, daemon=True).start()
    try:
        rank._work()
    except Exception as error:
        message = one_line(error)
        if isinstance(error, NameError) and task.source:
            message += (
                ". A worker cannot use the notebook's variables. Put imports inside it, and pass "
                "values as arguments"
            )
        rank._send(kind="error", message=message)
        try:
            traceback.print_exc()
            sys.stdout.flush()
        finally:
            os._exit(1)  # tearing down a broken process group can hang
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
