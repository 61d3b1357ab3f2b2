"""notebooks/qebc.ipynb, from end to end."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import rackbook
from rackbook import qebc
from support import ROOT, need, options, shown


def hiding(folder, *modules):
    """A PYTHONPATH on which these modules cannot be imported."""
    folder.mkdir()
    for module in modules:
        (folder / f"{module}.py").write_text(f"raise ImportError('no {module} here')")
    return f"PYTHONPATH={folder}"


def test_a_users_tables_are_timed_in_replicas_on_ranks_without_the_notebooks_packages(
    tmp_path, spawn
):
    need(find_spec("torchrec") and len(os.sched_getaffinity(0)) > 1, "TorchRec and two cores")
    values = options(
        max_rows=5_000,
        dtypes="int8,int4",
        batch_sizes="1,4",
        variants="accelerated,table_wise,row_wise,qec",
        threads=1,
        replicas="1,2",
        cores="all",
        launches=1,
        device="cpu",
        env=hiding(tmp_path / "path", "pandas", "matplotlib", "xopen", "chardet"),
    )
    command = shown("qebc.md", "tables=", {"examples": ROOT / "examples"})
    spawn(*command, *values, "--out", "o").finish(0).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/qebc")
    summary, variants = result.tables["summary"], result.tables["variants"].set_index("variant")
    assert len(summary) == 2 * (3 + 2 + 2)  # the usual load, two replicas, and int4
    assert set(summary["pooling"]) == {(1 + 1 + 40 + 20) / 4}
    assert (summary["p99_us"] >= summary["p50_us"]).all() and (summary["limit_gb_s"] > 0).all()
    assert summary["python_share"].dropna().between(0, 1, "neither").sum() == 4
    assert variants.loc["qec", "status"] == "refused"  # its tables differ in their dim
    (wrong,) = (finding for finding in result.findings if finding.code == "wrong-output")
    assert (wrong.level, wrong.subjects) == ("warning", ["row_wise"])  # it has mean pooling
    assert {"use", "bound", "dtypes", "refused", "rows-capped", "replica-scaling"} <= {
        finding.code for finding in result.findings
    }
    assert result.tables["metrics"]["x"].isna().any()
    assert result.environment["versions"]["torchrec"]
    assert result.folder.report.read_text().count("(CPU, not GPU)") == 6  # on each plot
    assert result.answer == qebc.answer(summary) and qebc.explain(result.tables["launches"])
    assert not list(result.folder.path.glob("*workload*"))


@pytest.mark.slow
def test_a_rank_imports_no_reader_of_files():
    need(find_spec("torchrec"), "TorchRec is not installed")
    code = "import sys, rackbook.qebc.worker.main, rackbook.qebc.worker.benchmark\n"
    code += "print(*(name for name in sys.modules if name.startswith('rackbook')))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "rackbook.qebc.workload" in (loaded := set(done.stdout.split()))
    assert not loaded & {"rackbook.inputs.files", "rackbook.qebc.readers", "rackbook.qebc.spec"}


def test_without_torchrec_it_is_skipped_with_the_command(tmp_path, spawn):
    values = options(env=hiding(tmp_path / "path", "fbgemm_gpu"), launches=1, replicas=1)
    command = spawn(*shown("qebc.md", "run qebc"), *values, "--out", "o")
    assert "rackbook install qebc" in command.finish(1).output
    result = rackbook.load(tmp_path / "o/qebc")
    assert (result.status, "metrics" in result.tables) == ("skipped", False)


def test_a_model_that_would_not_fit_is_refused_with_its_size(spawn):
    need(find_spec("torchrec"), "TorchRec is not installed")
    values = options(tables="uniform", max_rows=2e9, dim=4096, replicas=1)
    command = spawn(*shown("qebc.md", "--preset full"), *values)
    assert "194 TiB" in command.finish(1).output
