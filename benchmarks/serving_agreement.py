"""Compare the results of the serving notebook and aiperf on one real server.

    python benchmarks/serving_agreement.py PATH/TO/aiperf [ROUNDS] [USERS] [URL]

The server is SmolLM2-135M-Instruct under `transformers serve` on the CPU, or else that model at
the URL. The server has the last core to itself, so neither client slows it down. A shared machine
drifts by more than the tools differ, so the result is a ratio per round, with a 95% interval.
"""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from measuring import cost, interleaved
from rackbook import stats
from rackbook.serving.measuring import small_model
from serving_client import ours, results_in, theirs

INPUT, OUTPUT = 32, 16


def main(aiperf, rounds=10, users=1, url=None):
    users = int(users)
    requests = max(12, 6 * users)
    small_model.fetch()
    *for_clients, for_server = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if not url:
            os.sched_setaffinity(0, [for_server])
            server = small_model.command(small_model.MODEL, "cpu", 0)
            url = stack.enter_context(small_model.serving(server, Path(folder, "log"), lambda: 0))
        os.sched_setaffinity(0, for_clients)

        def once(build, *first):
            out = tempfile.mkdtemp(dir=folder)
            cost(build(*first, url, out, users, requests, INPUT, OUTPUT))
            return results_in(out)

        tools = {
            "rackbook": lambda: once(ours),
            "aiperf": lambda: once(theirs, aiperf, small_model.MODEL),
        }
        results = interleaved(tools, int(rounds))
    columns = [zip(*rows, strict=True) for rows in results.values()]
    for name, own, peer in zip(["TTFT (ms)", "ITL (ms)", "tokens/s"], *columns, strict=True):
        ratios = [a / b for a, b in zip(own, peer, strict=True)]
        found = stats.compare([1.0] * len(ratios), ratios, tolerance=0.1)
        print(
            f"{name}: rackbook {median(own):.1f}, aiperf {median(peer):.1f}; ratio "
            "{:.3f} (95% interval {:.3f} to {:.3f})".format(found.ratio, *found.interval)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
