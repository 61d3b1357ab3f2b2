import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.inputs import units


@pytest.mark.parametrize("typed", ["8G", "8g", "8 GiB", "8GB", " 8 gib ", "8192M", 2**33, 2.0**33])
def test_typed_sizes_are_binary(typed):
    assert units.parse_size(typed) == 2**33


@pytest.mark.parametrize("typed", ["", "8X", "-1K", "0", "1.5", "1,024", "G", True, None, "1e999"])
def test_what_is_no_size_is_refused(typed):
    with pytest.raises(UsageError, match="not a size"):
        units.parse_size(typed)


@given(st.integers(1, 2**50))
def test_a_printed_size_reads_back_to_its_printed_digits(size):
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.006)


def test_a_size_rounded_down_for_the_ranks_prints_as_the_round_one():
    assert [units.format_size(size) for size in (33553920, 2**30 - 1280)] == ["32 MiB", "1 GiB"]


def test_bits_and_bytes_differ_in_a_link_rate():
    typed = [400, "400G", "400 Gb/s", "50 GB/s", "400000 Mbit/s"]
    assert {units.parse_gbit_s(rate) for rate in typed} == {400}


def test_times_take_a_unit():
    times = {90: 90, "90s": 90, "1.5 min": 90, "2h": 7200, "500ms": 0.5, "2 hours": 7200}
    assert {time: units.parse_seconds(time) for time in times} == times
    with pytest.raises(UsageError, match="5 months"):
        units.parse_seconds("5 months")


def test_numbers_print_without_an_exponent():
    printed = [units.format_number(value) for value in (0.000123456, 9.999, 482.27, 17179.9)]
    assert printed == ["0.000123", "10.0", "482", "17,180"]
