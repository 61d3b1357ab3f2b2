"""`accelerate` against stock eager, FX plus script and AOTInductor.

26 int8 DLRM tables capped at a million rows, one thread, a new request for every call, and the
variants timed in turn. AOTInductor's first build takes a minute or two, and is then cached.
"""

import ctypes
import subprocess
import tempfile
import time
from functools import partial
from statistics import median

import torch

from measuring import interleaved
from rackbook.qebc import Lookups, accelerate
from rackbook.qebc.worker import memory
from rackbook.qebc.worker.models import Model
from rackbook.qebc.worker.traffic import Shape, Traffic
from rackbook.qebc.worker.variants import Builder

ROUNDS = 15
CALLS = {(1, 1): 60, (1, 20): 60, (32, 1): 40, (32, 20): 20, (512, 20): 5, (2048, 20): 2}

# A lower bound for any kernel on these tables: only load the cache lines of each row.
TOUCH = """
long touch(const char *tables, const long *starts, const long *ids, long count, long each) {
    long sum = 0;
    for (long table = 0; table < count; table++)
        for (const long *end = ids + each; ids < end; ids++) {
            const char *row = tables + starts[table] + *ids * 144;
            sum += row[0] + row[64] + row[128];
        }
    return sum;
}
"""


def touching(module):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/touch.so"]
        subprocess.run(command, input=TOUCH, text=True, check=True)
        touch = ctypes.CDLL(f"{folder}/touch.so").touch
    touch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 2
    tbe = module._emb_modules[0]
    tables = tbe.weights_host.data_ptr(), tbe.weights_offsets.data_ptr()
    return lambda it: touch(*tables, it.values().data_ptr(), 26, len(it.values()) // 26)


def block_us(serve, requests):
    """The median latency of a block of calls, without the first call."""
    times = []
    for request in requests():
        start = time.perf_counter()
        serve(request)
        times.append((time.perf_counter() - start) * 1e6)
    return median(times[1:])


@torch.inference_mode()
def compare(variants, traffic, shape, calls):
    def requests():
        return [traffic.request(shape) for _ in range(1 + calls)]

    request = traffic.request(shape)
    expected = variants["eager"](request).values()
    for name in ("script", "aot", "accelerated"):
        assert torch.equal(variants[name](request).values(), expected), name
    blocks = {name: partial(block_us, serve, requests) for name, serve in variants.items()}
    interleaved(blocks, 1)
    return interleaved(blocks, ROUNDS)


def main():
    torch.set_num_threads(1)
    workload, cpu = Lookups(max_rows=1_000_000).workload(), torch.device("cpu")
    model, traffic = Model(workload.tables, False, cpu, 0), Traffic(workload, cpu, [0])
    example = traffic.request(Shape(4, (20,) * 26))
    builder = Builder(model, "int8", model.quantized("int8"), example)
    variants = {name: builder.build(name) for name in ("eager", "script", "aot")}
    twin, start = model.quantized("int8"), time.perf_counter()
    fast = variants["accelerated"] = accelerate(twin)
    print(f"accelerate took {time.perf_counter() - start:.1f} s: engine {fast.engine}, ", end="")
    print(f"{fast.huge_pages:.0%} on huge pages")
    variants |= {"eager, huge pages": twin, "only touch rows": touching(twin)}

    print(f"\n{'speed-up over eager':<20}{'eager, µs':>10}", *(f"{n:>18}" for n in [*variants][1:]))
    for (batch, pooling), calls in CALLS.items():
        shape = Shape(batch, (pooling,) * 26)
        times = compare(variants, traffic, shape, calls)
        eager = times.pop("eager")
        ratios = [median(map(float.__truediv__, eager, own)) for own in times.values()]
        label = f"{batch} × {pooling}"
        print(f"{label:<20}{median(eager):>10,.0f}", *(f"{ratio:>18.2f}" for ratio in ratios))

    buffer = torch.ones(memory.stream_bytes() // 4)
    sequential = buffer.nbytes / block_us(torch.sum, lambda: [buffer] * 8) / 1e3
    ours, touch = (median(times[name]) for name in ("accelerated", "only touch rows"))
    moved = shape.traffic_bytes(model.tables, "int8", pooled=True) / ours / 1e3
    print(f"\nAt {label}, accelerated takes {ours / shape.lookups * 1e3:.1f} ns per row, ", end="")
    print(f"and only touching the rows {touch / shape.lookups * 1e3:.1f}.")
    print(f"It moves {moved:.1f} GB/s; a sequential read reaches {sequential:.1f} GB/s.")


if __name__ == "__main__":
    main()
