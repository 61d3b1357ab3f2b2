"""Compare the `balanced` plan with PyTorch's three load balancers, on the same document mixes.

Targets: within 2% of the lower bound on every mix and 0.5% on average, and ahead of PyTorch. At 1M
tokens on 8 ranks, at most 15% of its round-robin's remote blocks, in a median of under 20 ms.
"""

import math
import time
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.distributed.tensor.experimental._context_parallel._load_balancer import (
    _HeadTailLoadBalancer,
    _PerDocumentHeadTailLoadBalancer,
    _PTRRLoadBalancer,
)
from torch.nn.attention.flex_attention import BlockMask

from measuring import interleaved
from rackbook.context_parallel import Mask, plan
from rackbook.context_parallel.analysis.batches import draw
from rackbook.context_parallel.spec import DISTRIBUTIONS

BLOCK = 128
MIXES = 200


def mix(seed, tokens, longest):
    """Documents whose mean length is between 512 and 64K, with those over `longest` split."""
    random = np.random.RandomState(seed)
    lengths = draw(random, DISTRIBUTIONS[seed % 4], 2 ** random.uniform(9, 16), tokens)
    return np.array([min(longest, n - at) for n in lengths for at in range(0, n, longest)])


def torch_ptrr(work, ranks):
    """PTRR reads only the counts of a block mask, so the time to build a full mask is excluded."""
    counts = torch.tensor(work, dtype=torch.int32)[None, None]
    mask = BlockMask.from_kv_blocks(counts, counts[..., None], compute_q_blocks=False)
    return _PTRRLoadBalancer(mask, ranks)._generate_indices()[0].numpy()


def by_blocks(documents, ranks, order):
    """Convert a permutation of whole blocks to a plan."""
    owner = np.argsort(order[::BLOCK]) // (len(order) // BLOCK // ranks)
    return plan(documents, ranks, method=lambda *_: owner)


def torch_per_document(documents, ranks):
    """Return its imbalance. It cuts within blocks, and needs lengths divisible by 2 × ranks."""
    ends = np.unique(np.append(0, np.cumsum(documents) // (2 * ranks) * (2 * ranks)))
    balancer = _PerDocumentHeadTailLoadBalancer([np.diff(ends).tolist()], ranks, "cpu")
    order = balancer._generate_indices()[0].numpy()
    blocks = len(order) // BLOCK
    attended = np.zeros((blocks, blocks), bool)
    for begin, end in pairwise(ends):  # a document keeps its place
        own = slice(begin // BLOCK, -(-end // BLOCK))
        starts = np.maximum(0, np.arange(own.start, own.stop) * BLOCK - begin)
        last, first = (f.reduceat(order[begin:end], starts) for f in (np.maximum, np.minimum))
        attended[own, own] |= first <= last[:, None]
    work = attended.sum(axis=1).reshape(ranks, -1).sum(axis=1)
    return work.max() / work.mean()


def balance():
    sizes = [(1 << t, 1 << r) for t in range(15, 21) for r in range(2, 7) if t - r >= 10]
    over, at_ceiling = {}, []
    for seed in range(MIXES):
        tokens, ranks = sizes[seed % len(sizes)]
        documents = mix(seed, tokens, tokens)
        ours = plan(documents, ranks)
        head_tail = _HeadTailLoadBalancer(tokens, ranks, "cpu")._generate_indices()[0].numpy()
        imbalances = {
            "balanced": ours.imbalance,
            "torch PTRR": by_blocks(documents, ranks, torch_ptrr(ours.mask.work, ranks)).imbalance,
            "torch head-tail": by_blocks(documents, ranks, head_tail).imbalance,
            "torch per-document": torch_per_document(documents, ranks),
        }
        for name, imbalance in imbalances.items():
            over.setdefault(name, []).append(imbalance / ours.bound - 1)
        if over["balanced"][-1] > 0.02:
            at_ceiling.append(ours.work.max() == math.ceil(ours.work.mean()))
    print(f"{MIXES} mixes, 32K to 1M tokens on 4 to 64 ranks. Above the lower bound:")
    for name, values in over.items():
        print(f"  {name:20} mean {np.mean(values):7.2%}   worst {max(values):7.2%}")
    print(f"  balanced is over 2% on {len(at_ceiling)}, {sum(at_ceiling)} of them by rounding")


def timed(call):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def communication():
    remote, ms = [], {}
    for seed in range(MIXES // 2):
        documents = mix(seed, 1 << 20, 1 << 17)
        work = Mask.packed(documents).work
        ours, theirs = plan(documents, 8), by_blocks(documents, 8, torch_ptrr(work, 8))
        remote.append((ours.remote_share.mean(), theirs.remote_share.mean()))
        calls = {
            "balanced": partial(plan, documents, 8),
            "torch PTRR": partial(torch_ptrr, work, 8),
        }
        for name, times in interleaved({n: partial(timed, c) for n, c in calls.items()}, 2).items():
            ms.setdefault(name, []).extend(times)
    ours, theirs = np.transpose(remote)
    print(f"{len(remote)} mixes, 1M tokens on 8 ranks, no document over 128K:")
    print(f"  remote data needed: balanced {ours.mean():.1%}, torch PTRR {theirs.mean():.1%}")
    print(f"  their ratio: median {np.median(ours / theirs):.1%}, worst {max(ours / theirs):.1%}")
    for name, times in ms.items():
        print(f"  {name} plans in a median of {np.median(times):.1f} ms, at worst {max(times):.1f}")


torch.set_num_threads(1)
balance()
communication()
