import sys
from typing import Any

import pytest

import rackbook
from rackbook.errors import UsageError
from rackbook.inputs.values import convert
from rackbook.launch.job import Job
from rackbook.notebook.history import in_kernel
from rackbook.notebook.parameters import declared
from support import RACKBOOK, write_notebook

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


@pytest.mark.parametrize(
    "more",
    [
        "print(a)",
        "assert a",
        "if a:\n    a = 2",
        "%env A=1",
        "if a:\n    !ls",
        "match.start(a)",
        "'a cold start(no warm-up)'",
        START,
        "def worker(rank):\n    thread.start()",
        "# read by rackbook.start(name)",
    ],
)
def test_a_parameters_cell_may_hold_other_code(more):
    assert list(in_kernel(["b = 2", f"a = 1\n{more}", START])) == ["b", "a"]


def test_magics_at_the_top_and_in_an_assignment_are_no_syntax_errors():
    assert list(declared("%%time\nlogs = !ls *.log\nrest = (7\n% 2)")) == ["logs", "rest"]


def test_a_parameters_cell_is_known_though_a_run_was_started_before_it():
    assert list(in_kernel(["title = 'x'", START, "a = 1\nseed = 2", START])) == [
        "title",
        "a",
        "seed",
    ]


def test_plain_papermill_refuses_a_value_that_a_computed_parameter_would_not_follow():
    with pytest.raises(UsageError, match="n is computed from the default of size"):
        in_kernel(["size = 64\nn = size // 8", "# Parameters\nsize = 128", START])


def test_start_is_known_under_the_packages_alias():
    history = ["a = 1", "import rackbook as rb", "run = rb.start('own')", "later = 2"]
    assert list(in_kernel(history)) == ["a"]


def test_a_cell_that_computes_and_prints_sets_no_parameter():
    assert list(in_kernel(["a = 1", "device = pick()\nprint(device)", START])) == ["a"]


def test_names_set_under_an_if_or_together_are_parameters_and_a_loops_are_not():
    cell = "a = 1\nb, c = 2, [i for i in x]\nif a:\n    d = a = 4\nfor e in x:\n    f = e"
    found = declared(cell)
    assert {name: p.computed for name, p in found.items()} == {"a": False} | dict.fromkeys(
        "bcd", True
    )


EDITED = """
import os, pathlib
launches = 1
print(launches)
users = [2**power for power in range(3)]
steps = range(2)
folder = pathlib.Path("here")
headers = {"X-Own": "-".join(["hu" + "sh", "value"])}
if launches:
    seed = 7
else:
    timeout = 5
"""
USING = """
import dataclasses, pandas, rackbook
@dataclasses.dataclass
class Spec:
    users: list = None
    steps: list = None
    folder: str = None
    headers: dict = None
run = rackbook.start("own")
given = run.spec(Spec)
run.save("seen", pandas.DataFrame({"text": [f"{run.job.seed} {run.job.timeout} {given}"]}))
"""


@pytest.mark.parametrize(
    "command",
    [[*RACKBOOK, "run", "own"], [sys.executable, "-m", "papermill", "own.ipynb", "out.ipynb"]],
    ids=["rackbook run", "plain papermill"],
)
def test_what_an_edited_cell_computes_reaches_the_specs_however_it_is_run(tmp_path, spawn, command):
    write_notebook(tmp_path / "own.ipynb", "table = [dict(a=1)]", USING, parameters=EDITED)
    spawn(*command).finish(0)
    result = rackbook.load(next(tmp_path.glob("outputs/*/own")))
    assert result.tables["seen"]["text"][0] == (
        f"7 {Job().timeout} "
        "Spec(users=[1, 2, 4], steps=[0, 1], folder='here', headers={'X-Own': '[hidden]'})"
    )
    assert result.parameters.keys() == {"launches", "users", "steps", "folder", "headers", "seed"}


def test_a_parameter_that_plain_papermill_only_warns_of_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'max_bytes'"):
        in_kernel(["max_bytes = '1M'", "# Parameters\nmax_byte = '8M'\n", START])
