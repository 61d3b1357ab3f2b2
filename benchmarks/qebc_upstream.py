"""Do TorchRec's own benchmark and ours agree on eager, given the same tables and requests?

Theirs is `benchmark_model_with_warmup`, which times a list of requests as one, and ours times each
call. Both get copies of the same new requests. Theirs is also run as its script runs it, with one
list for every repeat.
"""

from functools import partial
from statistics import fmean, median

import torch
from torchrec.distributed.benchmark.base import benchmark_model_with_warmup
from torchrec.distributed.benchmark.embedding_collection_wrappers import _default_func_to_benchmark

from measuring import interleaved
from rackbook.qebc import Lookups
from rackbook.qebc.worker import timing
from rackbook.qebc.worker.models import Model
from rackbook.qebc.worker.traffic import Shape, Traffic

ROUNDS = 20
CALLS = {(1, 1): 100, (32, 20): 40, (512, 20): 5}
CPU = torch.device("cpu")
FLUSH = torch.ones(1 << 26)


def theirs_us(eager, requests, repeats=1):
    result = benchmark_model_with_warmup(
        name="eager",
        model=eager,
        warmup_inputs=requests[:3],
        bench_inputs=requests[3:],
        prof_inputs=[],
        world_size=1,
        output_dir="",
        num_benchmarks=repeats,
        func_to_benchmark=_default_func_to_benchmark,
        benchmark_func_kwargs=None,
        rank=-1,
        enable_logging=False,
        device_type="cpu",
    )
    return float(result.cpu_elapsed_time[-1]) * 1e3 / len(requests[3:])


@torch.inference_mode()
def ours_us(eager, requests):
    times = [timing.latency_us(eager, it, timing.clock(CPU)) for it in requests]
    return fmean(times[3:])


def on_new_requests(timer, eager, traffic, shape, calls):
    FLUSH.sum()  # evicts the rows that the previous timer left in the cache
    return timer(eager, [traffic.request(shape) for _ in range(3 + calls)])


def main():
    torch.set_num_threads(1)
    workload = Lookups(max_rows=1_000_000).workload()
    eager = Model(workload.tables, False, CPU, 0).quantized("int8")
    timers = {"ours": ours_us, "theirs": theirs_us, "replayed": partial(theirs_us, repeats=3)}
    for (batch, pooling), calls in CALLS.items():
        shape = Shape(batch, (pooling,) * 26)
        contenders = {  # with the same seed, and so the same requests
            name: partial(on_new_requests, timer, eager, Traffic(workload, CPU, [0]), shape, calls)
            for name, timer in timers.items()
        }
        times = interleaved(contenders, ROUNDS)
        ours = times.pop("ours")
        same, replayed = (median(map(float.__truediv__, it, ours)) for it in times.values())
        print(
            f"{batch} × {pooling}: ours {median(ours):,.0f} µs per call; theirs is {same:.2f} of "
            f"that, and {replayed:.2f} when it replays its requests"
        )


if __name__ == "__main__":
    main()
