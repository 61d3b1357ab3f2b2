from typing import Any

import pytest

from rackbook.errors import UsageError
from rackbook.parameters import declared, in_kernel
from rackbook.spec import convert

CELL = """
%matplotlib inline
flags = "a=b # c"  # has a second = in it
# Said above,
# on two lines.
size: rackbook.Size = "1M"
counts = [1, 2]
limit: int = None
cores = os.cpu_count()
"""
START = "run = rackbook.start('x')"


def test_the_parameters_cell_gives_defaults_types_and_help():
    found = declared(CELL)
    assert (found["flags"].default, found["flags"].help) == ("a=b # c", "has a second = in it")
    assert found["size"].help == "Said above, on two lines."
    assert convert("2k", found["size"].kind) == 2048
    assert convert("3,4", found["counts"].kind) == [3, 4]
    assert [convert(text, found["limit"].kind) for text in ("none", "3")] == [None, 3]
    assert (found["cores"].computed, found["cores"].kind) == (True, Any)


def test_a_kernel_finds_its_parameters_when_cells_are_run_again():
    once = ["", "import rackbook", "a = 1\nb = 'x'", START, "plot()"]
    assert list(in_kernel(once)) == ["a", "b"]
    assert list(in_kernel([*once, START])) == ["a", "b"]
    assert list(in_kernel([*once, "a = 1\nc = 2", START])) == ["a", "b", "c"]
    assert list(in_kernel([*once, "scratch = 1", START])) == ["a", "b"]
    assert list(in_kernel(["a = 1", "print(a)", START])) == ["a"]


def test_a_parameter_that_plain_papermill_only_warns_of_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'max_bytes'"):
        in_kernel(["max_bytes = '1M'", "# Parameters\nmax_byte = '8M'\n", START])
