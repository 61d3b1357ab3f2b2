"""The worker, in a process without pandas. It shares the notebook's compile cache."""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest

from rackbook.context_parallel.measuring import QUICK_COMPILE, Timings
from support import ROOT, Command

BOOT = ROOT / "lib/rackbook/launch/rank/boot.py"
ALONE = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


pytestmark = pytest.mark.slow


def trials(rank):
    import gc
    import sys

    gc.disable()
    sys.modules.update(dict.fromkeys(["pandas", "scipy", "matplotlib", "rackbook.inputs.files"]))
    import numpy as np
    import torch

    import rackbook.context_parallel.worker.main  # noqa: F401
    from rackbook.context_parallel import Mask, plan
    from rackbook.context_parallel.worker import attention
    from rackbook.context_parallel.worker.benchmark import Benchmark

    def errors(mask, backward=False, spoil=None):
        made = plan(mask, 4)
        bench = Benchmark(rank, made, 1, 1, 64, "float32")
        bench.backward = backward
        if spoil:
            spoil(made)
        return bench.check({"plan": made})["plan"]

    def swap_two_tokens(made):
        made.inverse[[5000, 5001]] = made.inverse[[5001, 5000]]

    def forget_to_shuffle(made):
        made.permutation.sort()

    def plain_attention(query, key, value, mask):
        allowed = mask.mask_mod(
            0, 0, torch.arange(query.size(2))[:, None], torch.arange(key.size(2))
        )
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed)

    rank.join()
    documents = Mask.packed([3000, 40, 900, 4000])
    scattered = np.random.RandomState(0).rand(64, 64) < 0.1
    found = {
        "right: padded documents": errors(documents),
        "right: window": errors(Mask.packed([8192], window=300)),
        "right: prefix": errors(Mask.packed([1000] * 8, prefix=300)),
        "right: any blocks": errors(Mask.from_blocks(scattered)),
        "wrong: two tokens": errors(documents, spoil=swap_two_tokens),
        "wrong: unshuffled": errors(documents, spoil=forget_to_shuffle),
    }
    rank.record(graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])
    small = Mask.packed([700, 200])
    for way in (
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch._dynamo.config.patch(disable=True),
    ):
        try:
            with way():
                errors(small)
        except Exception as error:
            rank.record(eager=str(error))
    # A CPU has no backward for flex_attention, so plain attention tries the check of gradients.
    attention.attend = plain_attention
    found["right: gradients"] = errors(small, backward=True)
    attention.attend = lambda q, k, v, mask: plain_attention(q, k.detach() + 0 * k, v, mask)
    found["wrong: gradients"] = errors(small, backward=True)
    rank.record(errors=found)
    gc.freeze()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    task = {"worker": "trials", "source": inspect.getsource(trials), "folder": str(folder)}
    task["env"] = QUICK_COMPILE | ALONE | {"GLOO_SOCKET_IFNAME": "lo", "RANK": "0"}
    Command([sys.executable, BOOT, json.dumps(task)], folder).finish(0, timeout=400)
    return list(map(json.loads, next(folder.rglob("*.jsonl")).read_text().splitlines()))


def test_the_check_passes_on_every_kind_of_mask_and_fails_on_a_wrong_permutation(recorded):
    errors = recorded[-1]["errors"]
    wrong = Timings(errors=errors, dtype="float32").wrong
    assert wrong == ["wrong: two tokens", "wrong: unshuffled", "wrong: gradients"]
    assert Timings(errors=errors, dtype="bfloat16").wrong == wrong  # the looser tolerance too
    assert len(errors) == 8


def test_one_graph_serves_every_mask_and_share(recorded):
    assert recorded[0]["graphs"] == 1


def test_a_fall_back_to_eager_is_an_error(recorded):
    assert ["TORCHDYNAMO_DISABLE" in row["eager"] for row in recorded if "eager" in row] == [
        True,
        True,
    ]


def test_a_plan_plugs_into_torchs_own_context_parallelism(spawn):
    # Torch compiles the making of its block mask, which here would only cost time.
    Path("start.py").write_text(
        "import gc, runpy, sys\n"
        "gc.disable()\n"
        "import torch\n"
        "torch.compiler.set_stance(force_backend='eager')\n"
        "runpy.run_path(sys.argv[1])\n"
        "gc.freeze()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    example = ROOT / "examples/context_parallel_torch.py"
    output = (
        spawn(*torchrun, "start.py", example, env={"CUDA_VISIBLE_DEVICES": ""}).finish(0).output
    )
    assert re.search(r"rank 0: 38\D+38\b", output)
    assert re.search(r"rank 1: 39\D+39\b", output)
