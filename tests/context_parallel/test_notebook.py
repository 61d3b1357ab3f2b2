"""notebooks/context_parallel.ipynb, with its attention run and with it only counted."""

import os
import re
import sys

import pytest

import rackbook
from rackbook.context_parallel.spec import PLANS
from support import ROOT, blocks, options, shown

NOTEBOOK = ROOT / "notebooks" / "context_parallel.ipynb"


@pytest.fixture
def keep_to_cores():
    """Give what the test starts only so many cores, however many the machine has."""
    cores = sorted(os.sched_getaffinity(0))
    yield lambda count: os.sched_setaffinity(0, cores[-count:])
    os.sched_setaffinity(0, cores)


def test_processes_share_one_compile_take_turns_and_give_the_unsharded_output_with_any_plan(
    tmp_path, spawn, keep_to_cores
):
    keep_to_cores(2)
    (tmp_path / "lengths.csv").write_text("length\n4500\n700\n2992\n")
    (tmp_path / "mine.py").write_text(*blocks("context_parallel.md", "python"))
    values = options(tokens="8K", ranks=4, launches=1, iterations=1, device="cpu")
    command = spawn(*shown("context_parallel.md", "mine.py"), *values, "--out", "o")
    command.finish(0, timeout=400).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/context_parallel")
    samples, launches = result.tables["samples"], result.tables["launches"]
    assert set(samples["rank"]) == {0, 1}
    assert set(result.tables["timings"]["rank"]) == {0, 1, 2, 3}
    assert samples.query("rank > 0")["compiles"].sum() == 0
    assert samples["in_turn"].any()
    assert tuple(launches["plan"]) == tuple(result.tables["summary"]["plan"]) == (*PLANS, "pairs")
    assert (launches["error"] < 1e-4).all()
    assert (launches[["attention_ms", "gather_ms"]] > 0).all(axis=None)
    codes = {finding.code for finding in result.findings}
    assert {"best-plan", "measured-time", "stand-ins", "cpu"} <= codes
    assert "noise-few-cores" not in codes
    speedup = result.tables["summary"].set_index("plan").loc["balanced", "speedup"]
    assert re.search(rf"balanced.*{speedup:.2f}.*CPU", result.answer)
    assert len(result.tables["metrics"].query("x.isna()")) == 6 * len(launches)
    assert result.folder.report.read_text().count("data:image/png") == 5
    kept = {path.name for path in result.folder.path.iterdir()}
    assert kept == {"notebook.ipynb", "report.html", "result.json", "tables", "logs"}


def test_with_no_compiler_it_counts_and_says_why_it_ran_nothing(tmp_path, spawn, keep_to_cores):
    keep_to_cores(1)
    (tmp_path / "lengths.txt").write_text("3000 500 70\n9000\n")
    values = {"documents": "lengths.txt", "plans": "balanced", "env": "CXX=absent++"}
    values |= {"ranks": "1", "ranks_per_node": "2", "launches": "1", "device": "cpu"}
    arguments = [word for name, value in values.items() for word in ("-p", name, value)]
    spawn(sys.executable, "-m", "papermill", NOTEBOOK, "out.ipynb", *arguments).finish(0)
    result = rackbook.load(next(tmp_path.glob("outputs/*/context_parallel")))
    findings = {finding.code: finding.text for finding in result.findings}
    assert "absent++" in findings["count-only"]
    assert "noise-few-cores" not in findings  # one of the two processes had nothing to do
    assert [it.subjects for it in result.findings if it.code == "padded"] == [[0, 1]]
    assert (result.status, list(result.tables["batches"]["tokens"])) == (
        "passed",
        [3570] * 2 + [9000] * 2,
    )
    assert "attention_ms" not in set(result.tables["metrics"]["metric"])


def test_a_million_tokens_are_counted(tmp_path, spawn):
    spawn(*shown("context_parallel.md", "tokens=1M"), "-p", "batches=2", "--out", "big").finish(0)
    shares = rackbook.load(tmp_path / "big/context_parallel").tables["shares"]
    assert shares["rank"].nunique() == 64


def test_the_full_preset_is_the_size_of_attention_gyms_test_bed(cli):
    output = cli("run", "context_parallel", "--preset", "full", "--dry-run").finish(0).output
    for name, value in {
        "batch_size": 16,
        "heads": 16,
        "tokens": 8192,
        "head_dim": 64,
        "ranks": 4,
    }.items():
        assert re.search(rf"\b{name}\W+{value}\b", output)


def test_the_python_of_the_docs_runs():
    scope = {}
    exec("".join(blocks("context_parallel.md", "python")), scope)
    assert scope["chosen"].imbalance < scope["mine"].imbalance
