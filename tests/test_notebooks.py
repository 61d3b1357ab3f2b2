"""What every shipped notebook has in common."""

import ast
import re
import runpy

import nbformat
import pytest

from rackbook.inputs.spec import kinds
from rackbook.suite import catalog
from rackbook.suite.workspace import TEMPLATE
from support import ROOT

every_notebook = pytest.mark.parametrize(
    "path", [*catalog.shipped(), TEMPLATE], ids=lambda path: path.stem
)


def calls_in(path):
    cells = (cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    return [node for cell in cells for node in ast.walk(ast.parse(cell)) if type(node) is ast.Call]


@every_notebook
def test_it_asks_a_question_explains_its_parameters_and_has_no_outputs(path):
    notebook = catalog.read(path)
    assert re.fullmatch(r"[A-Z].+\?", notebook.question)
    assert all(parameter.help for parameter in notebook.parameters.values())
    assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


@every_notebook
def test_it_analyses_with_pandas_plots_with_seaborn_and_answers_its_question(path):
    called = {ast.unparse(call.func) for call in calls_in(path)}
    assert any(name.startswith("sns.") for name in called)
    assert any(name.endswith((".groupby", ".pivot_table", ".query")) for name in called)
    assert {"run.answer", "run.finish"} <= called


@every_notebook
def test_every_parameter_is_visibly_passed_on(path):
    notebook = catalog.read(path)
    keywords = (keyword for call in calls_in(path) for keyword in call.keywords)
    passed = {it.arg for it in keywords if ast.unparse(it.value) == it.arg}
    assert passed >= {name for spec in notebook.specs for name in kinds(spec)} & {
        *notebook.parameters
    }


@pytest.mark.parametrize("path", catalog.shipped(), ids=lambda path: path.stem)
def test_the_parameters_cell_has_the_defaults_and_help_of_the_spec(path):
    synced = runpy.run_path(str(ROOT / "scripts/sync_parameters.py"))["synced"]
    assert synced(path) == nbformat.read(path, 4), "run scripts/sync_parameters.py"
    spec, _job = catalog.read(path).specs
    assert all("help" in field.metadata for field in spec.__dataclass_fields__.values())
