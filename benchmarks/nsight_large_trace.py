"""Analyse a generated PyTorch trace of 500 MB, or of the size in MB that the argument gives.

The peak memory must be under twice the size of the file. The peer only parses the same file with
Python's `json.load`, as most trace analysers do first. Times are the CPU time of the whole process.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nsight_large_capture import ANALYSIS, CALL, STEP, cost, medians

PARSE = "import json, sys; json.load(open(sys.argv[1]))"
ALL_REDUCE = {"Collective name": "allreduce", "In msg nelems": 1 << 22, "dtype": "Float"}
ALL_REDUCE |= {"Group size": 2, "Process Group Name": "0"}
LAUNCH = {"queued": 0, "device": 0, "context": 1, "stream": 7, "registers per thread": 32}
LAUNCH |= {"shared memory": 0, "grid": [128, 1, 1], "block": [256, 1, 1]}


def events_of_kernel(number: int) -> Iterator[dict[str, object]]:
    """The events that torch.profiler writes for one kernel: operators, launch and flow arrows."""

    def span(cat: str, name: str, delay: float, dur: float, args: object) -> dict[str, object]:
        where = {"pid": 0, "tid": 7} if cat == "kernel" else {"pid": 77, "tid": 77}
        start = 4.4e12 + 50 * number + delay
        return {"ph": "X", "cat": cat, "name": name, **where, "ts": start, "dur": dur, "args": args}

    ids = {"External id": number, "correlation": number}
    if number % STEP == 0:
        yield span("user_annotation", f"ProfilerStep#{number // STEP}", 0, 50 * STEP, {})
    for depth, name in enumerate(["aten::linear", "aten::t", "aten::addmm"]):
        yield span("cpu_op", name, depth, 20 - 2 * depth, {"External id": number, "Ev Idx": number})
    yield span("cuda_runtime", "cudaLaunchKernel", 5, 4 + number % 997 / 1000, ids | {"cbid": 211})
    name, about = f"void at::native::kernel_{number % STEP * 7 % 300}<{'float, ' * 20}int>(int)", {}
    if number % CALL == 50:
        name, about = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", ALL_REDUCE
    yield span("kernel", name, 15, 30 + number % 251 / 32, ids | LAUNCH | about)
    for phase in "sf":
        yield {"ph": phase, "id": number, "pid": 0, "tid": 7, "ts": 4.4e12, "cat": "ac2g"}


def write(path: Path, size: float) -> int:
    """Write whole steps until the file has `size` bytes, and return the number of kernels."""
    kernels = 0
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        while file.tell() < size:
            events = [e for n in range(kernels, kernels + STEP) for e in events_of_kernel(n)]
            file.write(json.dumps(events)[1:-1] + ",\n")
            kernels += STEP
        file.write('{"ph": "i", "name": "Record Window End"}], "traceName": "rank0"}')
    return kernels


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "rank0.json")
        kernels = write(trace, float(sys.argv[1] if sys.argv[1:] else 500) * 1e6)
        size_mb = trace.stat().st_size / 1e6
        print(f"{size_mb:.0f} MB, {kernels:,} kernels")
        contenders = {
            "rackbook, whole analysis": partial(
                cost, sys.executable, "-c", ANALYSIS, trace, kernels
            ),
            "json.load": partial(cost, sys.executable, "-c", PARSE, trace),
        }
        ours, theirs = medians(contenders, rounds=3)
    print(f"memory: {ours.peak_mb / size_mb:.2f} × the file")
    print(f"time: {ours.cpu_s / theirs.cpu_s:.2f} × json.load")
