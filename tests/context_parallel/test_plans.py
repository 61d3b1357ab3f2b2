import math
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.context_parallel import Mask, plan
from rackbook.context_parallel.batches import draw
from rackbook.context_parallel.plans import METHODS
from rackbook.context_parallel.spec import DISTRIBUTIONS, PLANS
from rackbook.errors import UsageError

DOCUMENTS = st.lists(st.integers(1, 40) | st.integers(1, 900), min_size=1, max_size=30)


def mixes(count, tokens, mean):
    random = np.random.RandomState(0)
    return [draw(random, DISTRIBUTIONS[at % 4], mean, tokens) for at in range(count)]


@pytest.mark.parametrize("method", PLANS)
@given(documents=DOCUMENTS, ranks=st.integers(1, 12))
def test_a_plan_gives_each_rank_as_many_blocks_and_its_order_can_be_undone(
    method, documents, ranks
):
    made = plan(documents, ranks, 16, method)
    tokens = np.arange(sum(documents) + made.padding)
    assert 0 <= made.padding < 16 * ranks
    assert (tokens[made.permutation][made.inverse] == tokens).all()
    for rank, own in enumerate(made.permutation.reshape(ranks, -1)):
        assert own.tolist() == np.flatnonzero(made.owner.repeat(16) == rank).tolist()
    assert made.imbalance >= made.bound - 1e-9


@pytest.mark.parametrize(
    ("method", "documents", "owner"),
    [
        ("contiguous", [8], "00001111"),
        ("striped", [8], "01010101"),
        ("Head-Tail", [8], "00111100"),
        ("head_tail", [6], "001110"),
        ("document_head_tail", [4, 1, 5], "0110001101"),
    ],
)
def test_the_simple_plans_are_what_their_names_say(method, documents, owner):
    assert "".join(map(str, plan(documents, 2, 1, method).owner)) == owner
    assert tuple(METHODS) == PLANS


@given(DOCUMENTS, st.integers(1, 8))
def test_ptrr_and_head_tail_give_the_order_that_torch_gives(documents, ranks):
    import torch
    from torch.distributed.tensor.experimental._context_parallel import _load_balancer as theirs

    documents = [*documents, 1 + -(sum(documents) + 1) % (32 * ranks)]
    made = plan(documents, ranks, 16, "ptrr")
    groups = theirs._PTRRLoadBalancer.ptrr_scheduling(torch.tensor(made.mask.work), ranks)
    assert (made.permutation[::16] // 16).tolist() == groups.ravel().tolist()
    order = theirs._HeadTailLoadBalancer(sum(documents), ranks, "cpu")._generate_indices()
    assert plan(documents, ranks, 16, "head_tail").permutation.tolist() == order[0].tolist()


@pytest.mark.parametrize(
    ("tokens", "ranks"), [(1 << 15, 32), (100_000, 7), (1 << 16, 64), (1 << 20, 24)]
)
@pytest.mark.parametrize("mean", [60, 2_000, 30_000])
def test_balanced_is_at_the_bound_as_nearly_as_whole_blocks_allow(tokens, ranks, mean):
    for documents in mixes(4, tokens, mean):
        made = plan(documents, ranks)
        work, others = sorted(made.mask.work), len(made.owner) // ranks - 1
        # The ranks with the n largest blocks also have n × others blocks, at best the smallest.
        least = max((sum(work[-n:]) + sum(work[: n * others])) / n for n in range(1, ranks + 1))
        assert made.work.max() <= 1.005 * math.ceil(least)


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4).filter(lambda d: sum(d) <= 6),
    st.integers(2, 3),
)
def test_on_a_few_blocks_no_plan_at_all_is_better_balanced(documents, ranks):
    made = plan(documents, ranks, 1)
    orders = np.array(list(set(permutations(made.mask.work))))
    assert made.work.max() == orders.reshape(len(orders), ranks, -1).sum(axis=2).max(axis=1).min()


@given(DOCUMENTS, st.integers(2, 12))
def test_balanced_is_never_behind_round_robin_by_more_than_it_gives_up(documents, ranks):
    assert (
        plan(documents, ranks, 16).imbalance <= 1.005 * plan(documents, ranks, 16, "ptrr").imbalance
    )


@pytest.mark.parametrize("mean", [100, 4_000, 20_000])
def test_balanced_needs_a_small_part_of_round_robins_remote_blocks(mean):
    for documents in mixes(4, 1 << 20, mean):
        documents = np.minimum(documents, 1 << 17)
        assert (
            plan(documents, 8).remote.sum() <= 0.15 * plan(documents, 8, method="ptrr").remote.sum()
        )


def test_balanced_moves_nothing_that_need_not_move():
    assert not plan([1 << 14] * 8, 8).remote.any()
    assert not plan([1 << 14, 1 << 14, 1 << 12, 1 << 12], 2).remote.any()
    window = Mask.packed([1 << 20], window=1024)
    assert plan(window, 8).remote.max() <= 3 * 8


def test_balanced_shares_one_document_as_cheaply_as_head_tail():
    ours, usual = (plan([1 << 18], 8, method=name) for name in ("balanced", "head_tail"))
    assert ours.remote.sum() <= usual.remote.sum()


def test_planning_needs_numpy_alone_and_gives_every_process_the_same_plan():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas', 'scipy', 'tqdm']))\n"
        "import rackbook\n"
        "print(rackbook.context_parallel.plan(range(1, 9999, 99), 6).owner.tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == f"{plan(range(1, 9999, 99), 6).owner.tolist()}\n"


def test_a_users_own_plan_is_a_function_of_the_padded_mask():
    made = plan(
        [300, 90], 3, method=lambda mask, ranks: np.argsort(mask.work, kind="stable") % ranks
    )
    assert (made.mask.work.tolist(), made.padding) == ([1, 2, 3, 2, 0, 0], 378)
    assert made.owner.tolist() == [1, 2, 0, 1, 0, 2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (([], 2), "no tokens"),
        (([0], 2), "no tokens"),
        (([5, -1], 2), "document 1 has -1 tokens"),
        (([5.5], 2), "5.5 tokens"),
        (([math.nan], 2), "nan tokens"),
        ((4096, 2), "one list of lengths"),
        (([[5], [6]], 2), "one list of lengths"),
        ((["5"], 2), "one list of lengths"),
        (([10**15], 2), "the limit is"),
        (([5], 0), "ranks must be"),
        (([5], 2.5), "ranks must be"),
        (([5], 10**9), "too many"),
        (([5], 2, 0), "block must be"),
        (([5], 2, 1, "balance"), "Did you mean 'balanced'"),
        (([4], 2, 1, lambda *_: [0, 0, 0, 1]), "the same number of blocks"),
        (([4], 2, 1, lambda *_: [1, 1, 2, 2]), "each rank from 0 to 1"),
        (([4], 2, 1, lambda *_: [0, 1]), "each of the mask's 4 blocks"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        plan(*arguments)
