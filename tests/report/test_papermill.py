"""From a notebook that plain papermill ran to its report and an exit status."""

import pytest

import rackbook
from support import everything_in, shown, write_notebook

CELLS = [
    "import rackbook, seaborn as sns\nrun = rackbook.start('own')\nopen('runs', 'a').write('x')",
    "sns.lineplot(x=[1, 2], y=[3, 4])",
    "assert fault != 'error'\nif fault: run.add(rackbook.Finding('problem', 'slow', 'Too slow.'))",
    "run.finish()",
]
PARAMETERS = "fault = ''\nmax_bytes = '1M'\ncollectives = 'all'\napi_token = ''"


def papermill(tmp_path, spawn, *parameters):
    write_notebook(tmp_path / "own.ipynb", *CELLS, parameters=PARAMETERS)
    own = {"notebooks/collectives.ipynb": "own.ipynb"}
    spawn(*shown("running.md", "papermill ", own), *parameters).finish()
    return next(tmp_path.glob("outputs/*/own"))


def test_the_executed_notebook_gives_a_report_with_its_plots_and_no_secret(tmp_path, spawn, cli):
    folder = papermill(tmp_path, spawn, "-p", "api_token", "hush-hush-hush")
    assert "rackbook report" in (tmp_path / "out.ipynb").read_text()
    spawn(*shown("running.md", "rackbook report out")).finish(0)
    report = (folder / "report.html").read_text()
    assert (report.count("<img"), "&lt;Axes" in report) == (1, False)
    assert "hush" not in everything_in(folder.parent)
    assert (tmp_path / "runs").read_text() == "x"

    # Given only the folder, it finds the notebook, or says that the plots are missing.
    (folder / "notebook.ipynb").unlink()
    (tmp_path / "out.ipynb").rename("out.json")
    assert "NOTEBOOK.ipynb" in cli("report", folder.parent).finish(0).output
    assert "NOTEBOOK.ipynb" in (folder / "report.html").read_text()
    (tmp_path / "out.json").rename("renamed.ipynb")
    cli("report", folder.parent).finish(0)
    assert (folder / "report.html").read_text().count("<img") == 1
    assert "own.ipynb" in cli("report", "own.ipynb").finish(2).output


@pytest.mark.parametrize(("fault", "status"), [("slow", 3), ("error", 1)])
def test_the_report_of_a_notebook_is_a_gate(tmp_path, spawn, cli, fault, status):
    folder = papermill(tmp_path, spawn, "-p", "fault", fault)
    assert "passed" not in cli("report", "out.ipynb").finish(status).output
    assert rackbook.load(folder).status == ("passed" if status == 3 else "failed")
