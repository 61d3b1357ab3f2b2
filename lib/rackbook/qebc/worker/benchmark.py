"""One launch on one rank: build the variants, check their output, and time them in turn."""

import gc
import itertools
import mmap
import random
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
import torchrec

from rackbook.errors import one_line
from rackbook.launch.rank import Rank, hardware
from rackbook.qebc.worker import memory, timing
from rackbook.qebc.worker.heartbeat import heartbeat
from rackbook.qebc.worker.memory import BLOCK, WARM_UP
from rackbook.qebc.worker.models import Model, relative_error
from rackbook.qebc.worker.replicas import Replicas
from rackbook.qebc.worker.traffic import Shape, Traffic, shapes
from rackbook.qebc.worker.variants import Builder, Serve
from rackbook.qebc.workload import BITS, UNPOOLED, Load, Workload, loads, model_bytes

_TOLERANCE = 1e-4  # sharded and unpooled modules sum in another order
_MIN_CALLS_FOR_P99 = 100
_STEPS_PER_CASE = 1 << 24


class Benchmark:
    """Every replica goes through the same cases, and waits during those that do not need it."""

    def __init__(
        self, rank: Rank, workload: Workload, device: torch.device, replicas: Replicas, run_id: str
    ) -> None:
        self._rank, self._workload, self._replicas, self._run_id = rank, workload, replicas, run_id
        self._model = Model(workload.tables, workload.weighted, device, rank.seed)
        self._traffic = Traffic(workload, device, [rank.seed, rank.launch, rank.index])
        self._shapes, self._now = shapes(workload), timing.clock(device)
        wanted = loads(workload.threads, workload.replicas, rank.per_node)
        self._loads = [it for it in wanted if it.threads * it.replicas <= len(replicas.cores)]
        self._cases = itertools.count(_STEPS_PER_CASE, _STEPS_PER_CASE)
        self._timed = 0

    def run(self) -> None:
        self._rank.record(
            kind="node",
            device=self._model.device.type,
            cores=len(self._replicas.cores),
            cache_bytes=memory.cache_bytes(),
            torchrec=getattr(torchrec, "__version__", None),
            fbgemm=getattr(fbgemm_gpu, "__version__", None),
        )
        self._measure_bandwidth()
        for dtype in self._workload.dtypes:
            used = self._loads if dtype == self._workload.dtypes[0] else self._loads[:1]
            served = {}
            if self._replicas.index < max(load.replicas for load in used):
                self._apply(next(load for load in used if self._replicas.index < load.replicas))
                served = dict(self._build_all(dtype))
            for load, shape in itertools.product(used, self._shapes):
                self._time(served, dtype, load, shape)
            self._begin_case()  # building or exiting would disturb replicas that still measure
            del served
            gc.collect()
        self._rank.record(kind="ids", folded=self._workload.folded, passes=self._traffic.passes)

    def _begin_case(self) -> int:
        self._replicas.barrier(step := next(self._cases))
        return step

    def _apply(self, load: Load) -> None:
        self._replicas.pin(load)
        torch.set_num_threads(load.threads)

    def _measure_bandwidth(self) -> None:
        """Measure the sequential read bandwidth of the memory, under each load."""
        self._rank.progress("the memory bandwidth test", 0)
        device = self._model.device
        buffer = torch.ones(memory.stream_bytes(on_gpu=device.type == "cuda") // 4, device=device)
        for load in self._loads:
            step = self._begin_case()
            if self._replicas.index < load.replicas:
                self._apply(load)
                times = self._time_block(torch.sum, [buffer] * 4, load, step, warm_up=1)
                rate = buffer.nbytes / float(np.median(times)) / 1e3
                self._rank.record(kind="limit", **load._asdict(), limit_gb_s=rate)
        self._begin_case()

    def _build_all(self, dtype: str) -> Iterator[tuple[str, Serve]]:
        """Yield the variants that can be built and that give the correct output."""
        is_base = self._replicas.index < self._loads[0].replicas
        example = self._traffic.request(self._shapes[0]._replace(batch=4), cached=True)
        eager = None
        for name in self._workload.variants_of(dtype, base_load=is_base):
            row: dict[str, Any] = {"kind": "variant", "variant": name, "dtype": dtype}
            with heartbeat(self._rank, f"the build of {name} in {dtype}"):
                try:
                    resident, start = _resident_bytes(), time.perf_counter()
                    eager = eager or self._model.quantized(dtype)
                    builder = Builder(
                        self._model, dtype, eager, example, self._workload.shards, self._run_id
                    )
                    serve = builder.build(name)
                    row |= {"added_bytes": _resident_bytes() - resident}
                    row |= {"build_s": time.perf_counter() - start}
                    row |= self._check(name, dtype, serve, eager, row["build_s"])
                except Exception as error:
                    traceback.print_exc()
                    reason = one_line(error)[:300]
                    row |= {"status": "refused", "reason": reason}
            self._rank.record(**row, model_bytes=model_bytes(self._model.tables, dtype))
            if row["status"] == "ok":
                yield name, serve
            elif name == "eager":
                return  # without eager, the other variants cannot be checked

    @torch.inference_mode()
    def _check(
        self, name: str, dtype: str, serve: Any, eager: Any, build_s: float
    ) -> dict[str, Any]:
        """Compare eager with the float model, and other variants with eager at every shape."""
        model = self._model
        if name == "eager":
            factors = tuple(min(factor, 20) for factor in self._shapes[0].factors)
            request = self._traffic.request(Shape(max(2, 1024 // len(factors)), factors))
            output = model.pooled(eager(request), request)
            error = relative_error(output, model.float_output(request))
            # Rounding normal values to n bits gives a relative error up to about 2.3 / (2^n - 1).
            most = 2.7 / (2 ** min(BITS[dtype], 11) - 1)
            return {"status": "ok" if error <= most else "wrong", "error": error}
        difference = 0.0
        for shape in self._shapes:
            request = self._traffic.request(shape)
            start, output = time.perf_counter(), serve(request)
            if name == "compile":  # it compiles when it is called
                build_s += time.perf_counter() - start
            outputs = (model.pooled(it, request) for it in (output, eager(request)))
            difference = max(difference, relative_error(*outputs))
        row = {"difference": difference, "build_s": build_s}
        if name == "accelerated":
            row |= {key: getattr(serve, key) for key in ("engine", "reason", "huge_pages")}
        return {"status": "ok" if difference <= _TOLERANCE else "wrong", **row}

    @torch.inference_mode()
    def _time(self, served: dict[str, Serve], dtype: str, load: Load, shape: Shape) -> None:
        workload, step = self._workload, self._begin_case()
        is_base, self._timed = load == self._loads[0], self._timed + 1
        if self._replicas.index >= load.replicas:
            return
        self._apply(load)
        cases = len(self._shapes) * (len(self._loads) + len(workload.dtypes) - 1)
        activity = f"{dtype} at batch size {shape.batch:,} and pooling factor {shape.pooling:.4g}"
        names = workload.variants_of(dtype, base_load=is_base)
        times: dict[str, list[float]] = {name: [] for name in names if name in served}
        for name in times:  # TorchScript optimizes, and torch.compile may compile, on early calls
            with heartbeat(self._rank, f"{activity}, {name}"):
                for _ in range(WARM_UP):
                    served[name](self._traffic.request(shape))
        waited, began = hardware.preempted_s(), time.perf_counter()
        # Every replica uses the same order.
        order = random.Random(f"{self._rank.seed} {self._rank.launch} {step}")
        for done in range(0, workload.calls, BLOCK):
            for name in order.sample(names, len(names)):
                step += 2
                if name in times:
                    self._rank.progress(activity, (self._timed - 1 + done / workload.calls) / cases)
                    number = WARM_UP + min(BLOCK, workload.calls - done)
                    requests = [self._traffic.request(shape) for _ in range(number)]
                    times[name] += self._time_block(served[name], requests, load, step)
        preempted = (hardware.preempted_s() - waited) / (time.perf_counter() - began)
        for name, latencies in times.items():
            row = _statistics(latencies) | {"preempted": preempted}
            if is_base and name in ("eager", "accelerated") and dtype == workload.dtypes[0]:
                row |= timing.shares(served[name], self._traffic, shape, self._model.device)
            moved = shape.traffic_bytes(self._model.tables, dtype, pooled=name not in UNPOOLED)
            case = {"variant": name, "dtype": dtype, "batch": shape.batch, "pooling": shape.pooling}
            self._rank.record(
                kind="timing", **case, **load._asdict(), **row, lookups=shape.lookups, bytes=moved
            )

    def _time_block(
        self, serve: Any, requests: list[Any], load: Load, step: int, warm_up: int = WARM_UP
    ) -> list[float]:
        """Return the latency of each request after the warm-up, while all replicas are busy."""
        timed = partial(timing.latency_us, serve, now=self._now)
        for request in requests[:warm_up]:
            timed(request)
        spare = itertools.cycle(requests[:warm_up])
        self._replicas.barrier(step + 1, load.replicas, lambda: timed(next(spare)))
        latencies = [timed(request) for request in requests[warm_up:]]
        spare = itertools.cycle(requests)
        self._replicas.barrier(step + 2, load.replicas, lambda: timed(next(spare)))
        return latencies


def _statistics(latencies: list[float]) -> dict[str, Any]:
    p50, p99 = np.percentile(latencies, [50, 99])
    p99 = p99 if len(latencies) >= _MIN_CALLS_FOR_P99 else None
    return {"p50_us": p50, "p99_us": p99, "mean_us": np.mean(latencies)}


def _resident_bytes() -> int:
    """The memory that this process uses: on its GPU if it has one, otherwise on the host."""
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return on_gpu or int(hardware.read(Path("/proc/self/statm")).split()[1]) * mmap.PAGESIZE
