"""notebooks/qebc.ipynb, from end to end."""

import os
import re
from importlib.util import find_spec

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


def test_without_torchrec_it_is_skipped_with_the_command(tmp_path, spawn):
    values = options(env=hiding(tmp_path / "path", "fbgemm_gpu"), launches=1, replicas=1)
    command = spawn(*shown("qebc.md", "run qebc"), *values, "-p", "device=cpu", "--out", "o")
    assert "rackbook install qebc --build cpu" in command.finish(1).output
    result = rackbook.load(tmp_path / "o/qebc")
    assert (result.status, "metrics" in result.tables) == ("skipped", False)


def test_the_full_preset_takes_the_parameters_that_the_docs_show(spawn):
    output = spawn(*shown("qebc.md", "--preset full"), "--dry-run").finish(0).output
    assert re.search(r"calls\W+500\b", output) and re.search(r"replicas\W+1\W+8\W+32\b", output)
