"""One launch on one rank: build each variant, check it, and time them in turns."""

import gc
import itertools
import math
import mmap
import random
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
import torchrec

from rackbook.errors import one_line
from rackbook.launch.rank import Rank, hardware
from rackbook.qebc import memory, stopwatch
from rackbook.qebc.memory import BLOCK, WARM_UP
from rackbook.qebc.models import Model, relative_error
from rackbook.qebc.replicas import Replicas
from rackbook.qebc.spec import BITS, UNPOOLED, Load, Lookups, model_bytes
from rackbook.qebc.traffic import Shape, Traffic, shapes
from rackbook.qebc.variants import Builder, Serve

_TOLERANCE = 1e-4  # sharded and unpooled modules sum in another order
_FEWEST_FOR_P99 = 100
_STEPS_A_CASE = 1 << 24
_LONGEST_BUILD_S = 1_800


class Bench:
    """Every replica walks the same cases, and waits out those that it has no part in."""

    def __init__(
        self, rank: Rank, spec: Lookups, device: torch.device, replicas: Replicas, occasion: str
    ) -> None:
        self._rank, self._spec, self._replicas, self._occasion = rank, spec, replicas, occasion
        self._model = Model(spec.capped_tables(), spec.weighted, device, rank.seed)
        with self._patiently("the reading of ids"):
            self._traffic = Traffic(spec, device, [rank.seed, rank.launch, rank.index])
        self._shapes, self._now = shapes(spec, self._model.tables), stopwatch.clock(device)
        loads = spec.loads(rank.per_node)
        self._loads = [it for it in loads if it.threads * it.replicas <= len(replicas.cores)]
        self._cases = itertools.count(_STEPS_A_CASE, _STEPS_A_CASE)
        self._timed = 0

    def run(self) -> None:
        gc.freeze()  # or a full collection walks all of torch's objects inside some timed call
        self._rank.record(
            kind="node",
            device=self._model.device.type,
            cores=len(self._replicas.cores),
            cache_bytes=memory.cache_bytes(),
            torchrec=getattr(torchrec, "__version__", None),
            fbgemm=getattr(fbgemm_gpu, "__version__", None),
        )
        self._measure_memory_limit()
        for dtype in self._spec.dtypes:
            loads = self._loads if dtype == self._spec.dtypes[0] else self._loads[:1]
            served = {}
            if self._replicas.index < max(load.replicas for load in loads):
                self._take(next(load for load in loads if self._replicas.index < load.replicas))
                served = dict(self._build_all(dtype))
            for load, shape in itertools.product(loads, self._shapes):
                self._time(served, dtype, load, shape)
            self._begin_case()  # building or exiting would disturb those who still measure
            del served
            gc.collect()
        self._rank.record(kind="ids", folded=self._traffic.folded, passes=self._traffic.passes)

    def _begin_case(self) -> int:
        self._replicas.meet(step := next(self._cases))
        return step

    def _take(self, load: Load) -> None:
        self._replicas.take_cores(load)
        torch.set_num_threads(load.threads)

    def _measure_memory_limit(self) -> None:
        """The rate of reading a large buffer from end to end, under each load."""
        self._rank.progress("the memory limit", 0)
        device = self._model.device
        buffer = torch.ones(memory.stream_bytes(on_gpu=device.type == "cuda") // 4, device=device)
        for load in self._loads:
            step = self._begin_case()
            if self._replicas.index < load.replicas:
                self._take(load)
                times = self._together(torch.sum, [buffer] * (WARM_UP + 5), load, step)
                rate = buffer.nbytes / float(np.median(times)) / 1e3
                self._rank.record(kind="limit", **load._asdict(), limit_gb_s=rate)
        self._begin_case()

    def _build_all(self, dtype: str) -> Iterator[tuple[str, Serve]]:
        """The variants that TorchRec builds, and that give the right output."""
        usual = self._replicas.index < self._loads[0].replicas
        example = self._traffic.request(self._shapes[0]._replace(batch=4), cached=True)
        eager = None
        for name in self._spec.variants_of(dtype, usual_load=usual):
            about: dict[str, Any] = {"kind": "variant", "variant": name, "dtype": dtype}
            with self._patiently(f"the build of {name} in {dtype}"):
                try:
                    resident, start = _resident_bytes(), time.perf_counter()
                    eager = eager or self._model.quantized(dtype)
                    builder = Builder(
                        self._model, dtype, eager, example, self._spec.shards, self._occasion
                    )
                    serve = builder.build(name)
                    about |= {"added_bytes": _resident_bytes() - resident}
                    about |= {"build_s": time.perf_counter() - start}
                    about |= self._check(name, dtype, serve, eager, about["build_s"])
                except Exception as error:
                    traceback.print_exc()
                    reason = one_line(error)[:300]
                    about |= {"status": "refused", "reason": reason}
            self._rank.record(**about, model_bytes=model_bytes(self._model.tables, dtype))
            if about["status"] == "ok":
                yield name, serve
            elif name == "eager":
                return  # the others have nothing to be held against

    @torch.inference_mode()
    def _check(
        self, name: str, dtype: str, serve: Any, eager: Any, build_s: float
    ) -> dict[str, Any]:
        """Hold eager against the float model, and any other against eager at every shape."""
        model = self._model
        if name == "eager":
            factors = tuple(min(factor, 20) for factor in self._shapes[0].factors)
            request = self._traffic.request(Shape(max(2, 1024 // len(factors)), factors))
            error = relative_error(model.pooled(eager(request), request), model.in_floats(request))
            # Rounding normal rows to n bits costs at most about 2.3 / (2^n - 1) of their size.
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
        about = {"difference": difference, "build_s": build_s}
        if name == "accelerated":
            about |= {key: getattr(serve, key) for key in ("engine", "reason", "huge_pages")}
        return {"status": "ok" if difference <= _TOLERANCE else "wrong", **about}

    @torch.inference_mode()
    def _time(self, served: dict[str, Serve], dtype: str, load: Load, shape: Shape) -> None:
        spec, step = self._spec, self._begin_case()
        usual, self._timed = load == self._loads[0], self._timed + 1
        if self._replicas.index >= load.replicas:
            return
        self._take(load)
        cases = len(self._shapes) * (len(self._loads) + len(spec.dtypes) - 1)
        doing = f"{dtype} at batch {shape.batch:,} × {shape.pooling:.4g}"
        names = list(spec.variants_of(dtype, usual_load=usual))
        times: dict[str, list[float]] = {name: [] for name in names if name in served}
        for name in times:  # TorchScript optimizes, and torch.compile may compile, on early calls
            with self._patiently(f"{doing}, {name}"):
                for _ in range(WARM_UP):
                    served[name](self._traffic.request(shape))
        waited, began = stopwatch.kept_waiting_s(), time.perf_counter()
        order = random.Random(f"{self._rank.seed} {self._rank.launch} {step}")  # as in all replicas
        for done in range(0, spec.calls, BLOCK):
            for name in order.sample(names, len(names)):
                step += 2
                if name in times:
                    self._rank.progress(doing, (self._timed - 1 + done / spec.calls) / cases)
                    number = WARM_UP + min(BLOCK, spec.calls - done)
                    requests = [self._traffic.request(shape) for _ in range(number)]
                    times[name] += self._together(served[name], requests, load, step)
        preempted = (stopwatch.kept_waiting_s() - waited) / (time.perf_counter() - began)
        for name, latencies in times.items():
            row = _figures(latencies) | {"preempted": preempted}
            if usual and name in ("eager", "accelerated") and dtype == spec.dtypes[0]:
                row |= stopwatch.shares(served[name], self._traffic, shape, self._now)
            moved = shape.traffic_bytes(self._model.tables, dtype, pooled=name not in UNPOOLED)
            case = {"variant": name, "dtype": dtype, "batch": shape.batch, "pooling": shape.pooling}
            self._rank.record(
                kind="timing", **case, **load._asdict(), **row, lookups=shape.lookups, bytes=moved
            )

    def _together(self, serve: Any, requests: list[Any], load: Load, step: int) -> list[float]:
        """Each request's latency, after the warm-up, with every replica busy all the while."""
        timed = partial(stopwatch.latency_us, serve, now=self._now)
        for request in requests[:WARM_UP]:
            timed(request)
        spare = itertools.cycle(requests[:WARM_UP])
        self._replicas.meet(step + 1, load.replicas, lambda: timed(next(spare)))
        latencies = [timed(request) for request in requests[WARM_UP:]]
        spare = itertools.cycle(requests)
        self._replicas.meet(step + 2, load.replicas, lambda: timed(next(spare)))
        return latencies

    @contextmanager
    def _patiently(self, doing: str) -> Iterator[None]:
        """Compiling or reading can take minutes without a word, which must not count as a hang."""
        over = threading.Event()

        def report() -> None:
            for _ in range(_LONGEST_BUILD_S // 2):
                if over.wait(2):
                    return
                self._rank.progress(doing)

        self._rank.progress(doing)
        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            yield
        finally:
            over.set()
            reporter.join()


def _figures(latencies: list[float]) -> dict[str, Any]:
    p50, p99 = np.percentile(latencies, [50, 99])
    p99 = p99 if len(latencies) >= _FEWEST_FOR_P99 else None
    return {"p50_us": p50, "p99_us": p99, "mean_us": math.fsum(latencies) / len(latencies)}


def _resident_bytes() -> int:
    """This process's memory: its GPU's where it uses one."""
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return on_gpu or int(hardware.read(Path("/proc/self/statm")).split()[1]) * mmap.PAGESIZE
