import ast
import json
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from support import ROOT

PACKAGE = ROOT / "lib" / "rackbook"
CORE = {"errors", "prose", "lazy", "inputs", "stats", "record", "launch", "report", "notebook"}
CORE |= {"run", "change"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """The modules of rackbook that a file imports, also inside functions and only for typing."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & MODULES.keys()


IMPORTS = {name: imports_of(path) for name, path in MODULES.items()}


def package_of(module):
    return [*module.split("."), "rackbook"][1]


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_no_packages_import_each_other_in_a_cycle():
    graph = defaultdict(set)
    for module, imported in IMPORTS.items():
        graph[package_of(module)] |= set(map(package_of, imported)) - {package_of(module)}
    assert set(TopologicalSorter(graph).static_order()) >= CORE


def test_imports_point_one_way():
    # A command with a topic's work behind it loads that topic.
    extra = {"rackbook.cli.profile": {"nsight"}, "rackbook.cli.install": {"qebc"}}
    above = {"__main__": {"cli"}, "cli": {"suite"}}
    for module, imported in IMPORTS.items():
        own = package_of(module)
        allowed = {own, *CORE, *above.get(own, ()), *extra.get(module, ())}
        assert set(map(package_of, imported)) <= allowed, module


def test_only_the_launchers_and_the_suite_import_a_scheduler():
    for module, imported in IMPORTS.items():
        if any(".slurm" in name or ".kubernetes" in name for name in imported):
            assert package_of(module) in ("launch", "suite", "cli"), module


def modules_after(code):
    report = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run(
        [sys.executable, "-c", f"{report}\n{code}"], capture_output=True, check=True
    )
    return set(done.stderr.decode().split())


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["run", "all", "--dry-run"]])
def test_commands_that_run_nothing_import_nothing_heavy(arguments):
    loaded = modules_after(f"sys.argv[1:] = {arguments}; from rackbook.cli import main; main()")
    assert "click" in loaded
    assert not loaded & {"pandas", "torch", "papermill", "matplotlib"}


@pytest.mark.slow
def test_the_runner_leaves_pyarrow_out_until_it_has_tables_to_read():
    runner = "import rackbook.suite.execute"
    assert not modules_after(runner) & {"pyarrow", "numpy"}
    assert "pyarrow" in modules_after(f"{runner}, pyarrow.fs")


def test_what_a_notebook_imports_leaves_torch_out():
    notebooks = [json.loads(path.read_text()) for path in (ROOT / "notebooks").glob("*.ipynb")]
    cells = [cell for book in notebooks for cell in book["cells"] if cell["cell_type"] == "code"]
    statements = [node for cell in cells for node in ast.parse("".join(cell["source"])).body]
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    loaded = modules_after("\n".join(map(ast.unparse, imports)))
    assert "seaborn" in loaded
    assert "torch" not in loaded


@pytest.mark.slow
def test_code_that_runs_on_a_rank_imports_no_analysis_or_file_reading_library():
    ours = [name for name in MODULES if name.endswith((".worker", ".rank.probe", ".rank.agent"))]
    assert len(ours) >= 10
    # TorchRec imports some of these itself where they are installed, so they are hidden.
    hidden = ["pandas", "scipy", "matplotlib", "pyarrow", "xopen", "chardet"]
    loaded = modules_after(f"sys.modules.update(dict.fromkeys({hidden}))\nimport {', '.join(ours)}")
    assert "rackbook.inputs.files" not in loaded
    assert loaded >= set(ours)
