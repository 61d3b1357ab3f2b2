"""The time that rackbook measures for a collective, compared with a bare loop of torch calls.

Target: within 5% from 1 MiB up. Both run alternately on the same ranks.
"""

import contextlib
import tempfile
from typing import Any

import numpy as np

import rackbook
from rackbook.inputs.units import format_size, format_time

SIZES = [1 << 10, 1 << 15, 1 << 20, 1 << 23]


def worker(rank: Any, sizes: list[int], rounds: int) -> None:
    import time

    import torch
    import torch.distributed as dist

    from rackbook.collectives.spec import Sweep
    from rackbook.collectives.worker.benchmark import Bench, Case, form_group

    rank.join()
    sweep = Sweep()
    bench = Bench(sweep, form_group(rank, "all"), rank.device, max(sizes))
    wait = torch.cuda.synchronize if rank.device.type == "cuda" else lambda: None

    def bare(collective: str, first: torch.Tensor, second: torch.Tensor) -> float:
        dist.barrier()
        wait()
        start = time.perf_counter()
        if collective == "all_reduce":
            for _ in range(sweep.iterations):
                dist.all_reduce(first)
        else:
            for _ in range(sweep.iterations):
                dist.all_to_all_single(second, first)
        wait()
        return (time.perf_counter() - start) / sweep.iterations * 1e6

    for collective in ("all_reduce", "alltoall"):
        for size in sizes:
            calls = bench.calls(Case(collective, size, collective == "all_reduce"))
            own = [torch.ones(size // 4, device=rank.device) for _ in range(2)]
            bench.warm_up(calls)
            for turn in range(rounds if size > 1 << 20 else 4 * rounds):  # short loops vary more
                for who in ("ours", "bare")[:: -1 if turn % 2 else 1]:
                    us = bench.time(calls).time_us if who == "ours" else bare(collective, *own)
                    rank.record(collective=collective, bytes=size, turn=turn, who=who, time_us=us)


def main() -> None:
    run = rackbook.start("timing-overhead", launches=6)
    samples = run.launch(worker, {"sizes": SIZES, "rounds": 30})
    run.finish()
    slowest = samples.groupby(["collective", "bytes", "launch", "who", "turn"])["time_us"].max()
    launches = slowest.groupby(["collective", "bytes", "launch", "who"]).mean().unstack()
    print(f"{len(run.environment['ranks'])} ranks on {run.environment['device']}")
    for (collective, size), rows in launches.groupby(["collective", "bytes"]):
        ratios = rows["ours"] / rows["bare"]
        bare, mean = format_time(rows["bare"].median()), np.exp(np.log(ratios).mean())
        print(
            f"{collective:>10} {format_size(size):>7}: bare {bare:>8}, rackbook / bare {mean:.3f} "
            f"(launches from {ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
