"""The serving notebook beside aiperf, on one real server: SmolLM2-135M-Instruct on the CPU.

python benchmarks/serving_agreement.py PATH/TO/aiperf [ROUNDS]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import cost, interleaved
from rackbook.serving import small_model
from serving_client import figures_in, ours, theirs

# One user: with more, a request's TTFT depends on which others it happens to be batched with.
WORKLOAD = {"users": 1, "requests": 6, "input_tokens": 32, "output_tokens": 16}


def main(aiperf, rounds=3):
    small_model.fetch()
    server = small_model.command(small_model.MODEL, "cpu", 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        small_model.serving(server, Path(folder, "server.log"), lambda: None) as url,
    ):

        def once(build, *first):
            out = tempfile.mkdtemp(dir=folder)
            cost(build(*first, url, out, **WORKLOAD))
            return figures_in(out)

        tools = {
            "rackbook": lambda: once(ours),
            "aiperf": lambda: once(theirs, aiperf, small_model.MODEL),
        }
        results = interleaved(tools, int(rounds))
    middle = [map(median, zip(*rows, strict=True)) for rows in results.values()]
    for name, own, peer in zip(["TTFT (ms)", "ITL (ms)", "tokens/s"], *middle, strict=True):
        print(f"{name}: rackbook {own:.1f}, aiperf {peer:.1f}, {own / peer - 1:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
