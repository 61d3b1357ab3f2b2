"""Someone at a real kernel, who edits cells and runs them again, in any order."""

from pathlib import Path

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

import rackbook
from support import write_notebook

pytestmark = pytest.mark.slow

START = 'run = rackbook.start("own")'
FINISH = "run.finish()"
SPEC = """
import dataclasses, rackbook
from rackbook.inputs.spec import convert_fields
@dataclasses.dataclass
class Spec:
    width: int = 1
    logs: rackbook.Files | None = None
    def __post_init__(self):
        convert_fields(self)
"""


@pytest.fixture
def kernel():
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), transport="ipc", ip="kernel"
    )
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(240)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def lab(tmp_path, kernel):
    """Run cells as JupyterLab does, and return the latest run's result and the cells' errors."""

    def execute(*cells):
        # With stop_on_error, a kernel may drop a cell that comes just after an error's reply.
        options = {"allow_stdin": True, "stop_on_error": False, "reply": True, "timeout": 240}
        replies = [kernel.execute(cell, **options) for cell in cells]
        results = [rackbook.load(path.parent) for path in tmp_path.rglob("result.json")]
        errors = [reply["content"]["evalue"] for reply in replies if "evalue" in reply["content"]]
        return max(results, key=lambda result: result.started, default=None), errors

    execute(SPEC)
    return execute


def warned(result):
    return [(found.code, *found.subjects) for found in result.findings]


def test_a_spec_takes_its_fields_from_whichever_cell_set_them(lab):
    lab("title = 'too early'", START)
    result, errors = lab("%%time\nwidth = int('8')", START, "assert run.spec(Spec).width == 8")
    assert (result.parameters, errors) == ({"title": "too early", "width": 8}, [])
    _, errors = lab("import glob\nlogs = glob.glob('*.log')", START, "run.spec(Spec)")
    assert [error.partition(":")[0] for error in errors] == ["logs"]


def test_the_record_has_the_values_that_the_cells_used_or_says_that_it_has_not(lab):
    cell = "import numpy\nsize: rackbook.Size = '1K'\ndepth = 2\nsteps = [numpy.int64(3)]"
    start = "run = rackbook.start('own', depth=5)\nassert (size, depth) == (2048, 5)"
    result, errors = lab(cell, "size = '2K'", start, FINISH)
    assert (result.parameters, errors) == ({"size": 2048, "depth": 5, "steps": [3]}, [])
    assert not result.findings
    result, _ = lab(
        "widht = 4", "seed = 1\nlaunchs = 2", START, "depth = 6", "run.spec(Spec)", FINISH
    )
    assert warned(result) == [("parameter-changed", "depth"), ("parameter-unused", "launchs")]


def test_a_list_that_a_cell_fills_is_no_changed_parameter_and_one_size_is_a_list(lab):
    cells = "sizes: list[rackbook.Size] = ['1K']\ncounts = [1]", "# Parameters\ncounts = 5"
    result, _ = lab(*cells, f"parts = []\n{START}\nparts.append(1)", "run.spec(Spec)", FINISH)
    assert (result.parameters["sizes"], result.parameters["counts"]) == ([1024], [5])
    assert not result.findings


@pytest.mark.parametrize(("given", "sizes"), [("128", [128]), ("'16,32'", [16, 32])])
def test_papermills_value_for_a_computed_list_becomes_a_list(lab, given, sizes):
    cells = "sizes = [2**i for i in range(3)]", f"# Parameters\nsizes = {given}"
    _, errors = lab(*cells, START, f"assert sizes == {sizes}")
    assert errors == []


def test_under_the_runner_a_parameter_outside_its_cell_is_pointed_out(tmp_path, cli):
    cells = [
        "env = {'A': '1'}\ndevice = 'mine'\nprint(device)",
        f"import rackbook\n{START}",
        FINISH,
    ]
    write_notebook(tmp_path / "own.ipynb", *cells, parameters="seed = 0")
    cli("run", "own", "--out", "o").finish(0)
    assert warned(rackbook.load(tmp_path / "o/own")) == [("parameter-unused", "env")]


def test_a_run_that_lacks_its_measurement_does_not_pass_because_another_cell_does(lab):
    result, _ = lab("width = 'wide'", f"{START}\nrun.spec(Spec)", "1 + 1", FINISH)
    assert (result.status, "'wide' is not a whole number" in result.error) == ("failed", True)
    measure = "with run.measuring():\n    if stop: raise KeyboardInterrupt"
    result, _ = lab(START, "stop = True", measure, "1 + 1", "absent", FINISH)
    assert result.status == "interrupted"
    result, _ = lab(START, measure, "stop = False", measure, "absent", "1 + 1", FINISH)
    assert result.status == "passed"


def test_a_cell_that_is_run_again_takes_back_what_it_found(lab):
    find = "run.add(rackbook.Finding('info', 'took', f'{next(times)} ms'))"
    other = "run.add(rackbook.Finding('info', 'took', 'elsewhere'))"
    result, _ = lab(START, "times = iter([5, 1])", find, other, find, FINISH)
    assert [found.text for found in result.findings] == ["elsewhere", "1 ms"]


def test_a_run_stays_in_its_folder_when_a_cell_changes_directory(lab, tmp_path):
    Path("sub").mkdir()
    result, _ = lab(START, "%cd sub", FINISH)
    assert (result.status, result.folder.path.parents[2]) == ("passed", tmp_path)


@pytest.mark.parametrize("start", [START, "run = rackbook.start('own', Spec(), seed=seed)"])
@pytest.mark.parametrize("corrected", ["seed = 1\nlaunches = 2", "seed = 1"])
def test_a_misspelt_parameter_loses_its_warning_once_it_is_corrected(lab, start, corrected):
    result, _ = lab("seed = 1\nlaunchs = 2", start, FINISH)
    assert warned(result) == [("parameter-unused", "launchs")]
    start = start.replace("seed=seed", "seed=seed, launches=2")
    result, errors = lab(corrected, start, FINISH)
    assert (warned(result), errors) == ([], [])


def test_a_second_notebook_in_the_kernel_has_only_its_own_parameters(lab):
    lab("launches = 7\nwidth = 3", START, "run.spec(Spec)", FINISH)
    other = "import rackbook", "seed = 5", "run = rackbook.start('other')"
    result, errors = lab(
        *other, "assert (run.spec(Spec).width, run.job.launches) == (1, 3)", FINISH
    )
    assert (result.parameters, errors) == ({"seed": 5}, [])
    result, _ = lab(START, FINISH)
    assert result.parameters == {"launches": 7, "width": 3}


def test_two_runs_of_one_notebook_share_its_parameters(lab):
    result, _ = lab("launches = 7", START, FINISH, "seed = 2", "run = rackbook.start('other')")
    assert result.parameters == {"launches": 7, "seed": 2}


def test_a_run_that_is_given_its_spec_records_that_and_no_other_variable(lab):
    start = "run = rackbook.start('own', Spec(width=width), timeout='2m')"
    result, errors = lab("width = '8'\nremark = 'mine'", start, FINISH)
    assert (result.parameters, errors) == ({"width": 8, "logs": None, "timeout": 120}, [])
    assert not result.findings
    result, _ = lab(start, "width = 9", "with run.measuring(): pass", FINISH)
    assert warned(result) == [("parameter-changed", "width")]


def test_tab_lists_the_public_names_and_shift_tab_explains_them(kernel):
    def completions(text):
        reply = kernel.complete(text, reply=True, timeout=240)
        return {match.rpartition(".")[2] for match in reply["content"]["matches"]}

    kernel.execute("import rackbook.collectives", reply=True, timeout=240)
    names = completions("rackbook.")
    assert names >= {"start", "load", "Finding", "collectives", "nsight", "report"}
    assert not names & {"exports", "TYPE_CHECKING"}
    assert completions("rackbook.collectives.") >= {"Sweep", "read_logs", "measure"}
    reply = kernel.inspect("rackbook.collectives.Sweep", reply=True, timeout=240)
    assert "max_bytes = '16M'" in reply["content"]["data"]["text/plain"]
