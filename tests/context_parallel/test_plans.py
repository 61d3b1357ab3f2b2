import math
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.context_parallel import Mask, plan
from rackbook.context_parallel.analysis.batches import draw
from rackbook.context_parallel.planning.plans import METHODS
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


@pytest.mark.parametrize("share", [1, 3, 9])
def test_where_torchs_head_tail_cuts_a_block_its_busiest_rank_has_the_work_of_ours(share):
    from torch.distributed.tensor.experimental._context_parallel import _load_balancer as theirs

    order = theirs._HeadTailLoadBalancer(share * 4 * 8, 4, "cpu")._generate_indices().view(-1, 8)
    attended = order.amin(dim=1) <= order.amax(dim=1)[:, None]
    assert plan([share * 4 * 8], 4, 8, "head_tail").work.max() == attended.view(4, -1).sum(1).max()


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


@pytest.mark.parametrize(("blocks", "ranks"), [(128, 4), (256, 4), (256, 8)])
@pytest.mark.parametrize("window", [4, 8, 16])
@pytest.mark.parametrize("sinks", [0, 2])
def test_balanced_does_not_scatter_the_equal_rows_of_a_window(blocks, ranks, window, sinks):
    query, key = np.ogrid[:blocks, :blocks]
    mask = Mask.from_blocks((key <= query) & ((query - key < window) | (key < sinks)))
    assert plan(mask, ranks).remote_share.mean() < 0.25


def test_one_long_document_among_short_ones_is_sent_little_more_than_it_must_be():
    made = plan([128] * 3000 + [1 << 17] + [128] * 4168, 8)
    # The n ranks that stop earliest in it must reach far enough to find their part of the work.
    work, short = np.cumsum(np.arange(1, 1025)), 1024
    reach = np.searchsorted(work, np.arange(1, 9) * (made.work.mean() - short))
    assert reach.sum() - 1024 <= made.remote.sum() <= 1.15 * (reach.sum() - 1024)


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


def test_a_users_plan_cannot_change_the_counts_by_which_it_is_judged():
    with pytest.raises(ValueError, match="read-only"):
        plan([600, 100, 200], 2, method=lambda mask, ranks: mask.work.sort())


def test_values_of_numpy_and_torch_give_the_plan_that_pythons_give():
    import torch

    usual = plan([1024, 300], 3).permutation.tolist()
    for documents in (
        torch.tensor([1024, 300], dtype=torch.int32),
        torch.tensor([1024.0, 300], requires_grad=True),
        np.array([1024, 0, 300], np.float16),
        iter([1024, 300]),
        {"a": 1024, "b": 300}.values(),
    ):
        assert plan(documents, torch.tensor(3), np.uint8(128)).permutation.tolist() == usual
    assert plan(Mask.from_blocks(np.eye(300), np.uint8(128)), 7).padding == 128


def test_ranks_beyond_the_blocks_get_padding():
    made = plan([300], 16_384)
    assert (made.work[:4].tolist(), made.imbalance) == ([1, 2, 3, 0], made.bound)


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
        (([5], 10**9), "the limit is 16,384"),
        (([5], 2, 10**30), "block is .* the limit"),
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
