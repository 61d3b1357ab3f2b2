"""Llama 3.1 8B on 128 H100 GPUs: the forecast, compared with torchtitan's published throughput.

The compute time is set so that the predicted step on 8 GPUs is the published one. The collectives'
times come from nccl-tests logs of H100 nodes, such as those in xxrjun/nccl-tests-cluster.
Usage: training_published.py LOG_OF_10_NODES LOG_OF_1_NODE
"""

import subprocess
import sys
import tempfile

from scipy.optimize import brentq

import rackbook
from measuring import RACKBOOK
from rackbook.training import predict_step

# Tokens/s per GPU on 8 and on 128 GPUs under FSDP, from docs/performance.md of pytorch/torchtitan.
PUBLISHED = {"eager": (5762, 5605), "compiled": (6667, 6514)}
SEQUENCE_LENGTH, BATCH_SIZE = 8192, 2

values = ["gpu=H100", "model=8B", "parallelism=fsdp", f"baseline={','.join(sys.argv[1:])}"]
values += [f"sequence_length={SEQUENCE_LENGTH}", f"batch_size={BATCH_SIZE}", "checkpointing=false"]
with tempfile.TemporaryDirectory() as out:
    run = [*RACKBOOK, "run", "training", "--out", out, *(f"-p{value}" for value in values)]
    subprocess.run(run, check=True, capture_output=True)
    tables = dict(rackbook.load(f"{out}/training").tables)


def tokens_per_s(speed: float, nodes: int, column: str = "step_ms") -> float:
    step_ms = predict_step(tables, "fsdp", nodes, compute_scale=speed)[column]
    return SEQUENCE_LENGTH * BATCH_SIZE / step_ms * 1e3


for name, (on_8, on_128) in PUBLISHED.items():
    speed = brentq(lambda speed, target: tokens_per_s(speed, 1) - target, 0.1, 10, args=(on_8,))
    forecast = tokens_per_s(speed, 16)
    print(
        f"{name}: forecast {forecast:,.0f} tokens/s per GPU, published {on_128:,}, "
        f"error {forecast / on_128 - 1:+.1%} (assuming perfect scaling: {on_8 / on_128 - 1:+.1%})"
    )
