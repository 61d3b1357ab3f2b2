"""Our counts against the blocks that torch finds by looking at every pair of tokens."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from rackbook.context_parallel import Mask, plan
from rackbook.errors import UsageError

DOCUMENTS = st.lists(st.integers(1, 70), min_size=1, max_size=8)
KINDS = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"window": st.integers(1, 60)}),
    st.fixed_dictionaries({"prefix": st.integers(0, 60)}),
)
MATRICES = st.integers(1, 12).flatmap(lambda n: arrays(bool, (n, n))).filter(np.any)


def rule(documents, padding, window=10**9, prefix=0):
    document = torch.repeat_interleave(torch.tensor([*documents, padding]))
    place = torch.cat([torch.arange(length) for length in [*documents, padding]])

    def attends(batch, head, query, key):
        together = (document[query] == document[key]) & (query < sum(documents))
        return together & (query - key < window) & ((key <= query) | (place[key] < prefix))

    return attends


def dense(counts, indices):
    return BlockMask.from_kv_blocks(counts, indices).to_dense()[0, 0].bool().numpy()


@pytest.mark.slow
@settings(max_examples=25)
@given(DOCUMENTS, st.sampled_from([1, 4, 16, 128]), st.integers(1, 4), KINDS)
def test_blocks_equal_those_of_create_block_mask(documents, block, ranks, kind):
    made = plan(Mask.packed(documents, block, **kind), ranks)
    tokens = sum(documents) + made.padding
    theirs = create_block_mask(
        rule(documents, made.padding, **kind), 1, 1, tokens, tokens, "cpu", block
    )
    assert (
        made.mask.work.tolist() == (theirs.kv_num_blocks + theirs.full_kv_num_blocks)[0, 0].tolist()
    )
    assert made.mask.dense(np.arange(made.mask.blocks)).tolist() == theirs.to_dense()[0, 0].tolist()


@pytest.mark.slow
@settings(max_examples=25)
@given(DOCUMENTS, st.sampled_from([4, 16]), st.integers(1, 4), KINDS)
def test_a_ranks_block_mask_is_its_rows_of_torchs_own(documents, block, ranks, kind):
    from rackbook.context_parallel.worker.attention import block_mask

    made = plan(Mask.packed(documents, block, **kind), ranks)
    tokens, own = len(made.permutation), made.permutation.reshape(ranks, -1)[-1]
    whole = rule(documents, made.padding, **kind)
    places = torch.tensor(own)
    sizes = (1, 1, len(own), tokens, "cpu")
    theirs = create_block_mask(lambda b, h, q, k: whole(b, h, places[q], k), *sizes, block)
    ours = block_mask(made.mask, own, torch.device("cpu"))
    for counts, indices in [
        ("kv_num_blocks", "kv_indices"),
        ("full_kv_num_blocks", "full_kv_indices"),
    ]:
        found, expected = (dense(getattr(m, counts), getattr(m, indices)) for m in (ours, theirs))
        assert (found == expected).all()
    assert torch.equal(create_mask(ours.mask_mod, *sizes), create_mask(theirs.mask_mod, *sizes))


@given(MATRICES, st.integers(1, 5), st.sampled_from(["contiguous", "ptrr", "balanced"]))
def test_any_block_masks_work_and_remote_blocks_are_those_of_its_matrix(matrix, ranks, method):
    made = plan(Mask.from_blocks(matrix), ranks, method=method)
    matrix = np.pad(matrix, (0, made.padding // 128))
    assert (made.mask.dense(np.arange(len(matrix))) == matrix).all()
    for rank in range(ranks):
        own = made.owner == rank
        assert made.work[rank] == matrix[own].sum()
        assert made.remote[rank] == (matrix[own].any(axis=0) & ~own).sum()


def test_a_mask_of_torchs_own_can_be_planned():
    theirs = create_block_mask(lambda b, h, q, k: (q - k).abs() < 200, 1, 1, 1024, 1024, "cpu")
    assert Mask.from_blocks(theirs.to_dense()).work.tolist() == [3, 4, 5, 5, 5, 5, 4, 3]


@pytest.mark.parametrize(
    ("matrix", "complaint"),
    [
        ([[1, 0, 1], [0, 1, 1]], "square"),
        ([[1], [1, 1]], "differ in length"),
        ([[1, 0], [2, 1]], "only 0 and 1"),
        ([[0.0, -np.inf], [0.0, 0.0]], "only 0 and 1"),
        ([[0, 0], [0, 0]], "all zeros"),
    ],
)
def test_a_bad_block_mask_is_refused(matrix, complaint):
    with pytest.raises(UsageError, match=complaint):
        Mask.from_blocks(matrix)
