from contextlib import suppress
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.inputs.values import Size, convert


@pytest.mark.parametrize(
    ("typed", "kind", "meant"),
    [
        ("2.10", str, "2.10"),
        ("12345_7", Any, "12345_7"),
        ("2.10", Any, "2.10"),
        ("1:30:00", Any, "1:30:00"),
        ("42", Any, 42),
        ("1e3", int, 1000),
        ("No", bool, False),
        ("none", int | None, None),
        ("1,8, 32", list[int], [1, 8, 32]),
        ("[1K, '2 MiB']", tuple[Size, ...], (1024, 2 << 20)),
        (8, list[int], [8]),
        ("Out-Of-Place", Literal["in_place", "out_of_place"], "out_of_place"),
        ("A=x,y, B=2", dict[str, str], {"A": "x,y", "B": "2"}),
        ("NCCL_IB_HCA==mlx5_0,mlx5_1", dict[str, str], {"NCCL_IB_HCA": "=mlx5_0,mlx5_1"}),
        ('{"A": 1}', dict[str, str], {"A": "1"}),
        ('{"A": true}', dict[str, bool], {"A": True}),
    ],
)
def test_the_declared_type_decides_what_text_means(typed, kind, meant):
    assert convert(typed, kind) == meant


@pytest.mark.parametrize(
    ("typed", "kind"),
    [
        ("1.5", int),
        ("1.000", int),
        ("1,024", list[int]),
        (True, int),
        ("nan", float),
        ("maybe", bool),
        ("-1", bool),
        (None, int),
        ([1, 2], int),
        ("A", dict[str, str]),
    ],
)
def test_a_value_that_is_wrong_or_could_mean_two_things_is_refused(typed, kind):
    with pytest.raises(UsageError):
        convert(typed, kind)


KINDS = [int, float, bool, Size, list[int], dict[str, str], int | None, Literal["a", "b"]]


@given(st.text("019.,e-_ KM[]{}=ab'"), st.sampled_from(KINDS))
def test_any_text_is_refused_plainly_or_converts_once_and_for_all(text, kind):
    with suppress(UsageError):
        value = convert(text, kind)
        assert convert(value, kind) == value
