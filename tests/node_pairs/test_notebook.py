"""The whole notebook, on real processes and on a simulated network."""

import os
import subprocess
import sys

import pytest

import rackbook
from fabric import write_simulated_notebook
from support import options

# Rank 1's first child stops itself at once. A signal from outside could arrive too late.
FREEZING = """
import os, signal
if os.environ.get("RANK") == "1":
    born = []
    os.register_at_fork(
        after_in_parent=lambda: born.append(1),
        after_in_child=lambda: born or os.kill(os.getpid(), signal.SIGSTOP),
    )
"""


def test_on_one_machine_a_child_that_freezes_costs_one_measurement(tmp_path, cli):
    (tmp_path / "fault").mkdir()
    (tmp_path / "fault/sitecustomize.py").write_text(FREEZING)
    path = f"{tmp_path / 'fault'}:{os.environ.get('PYTHONPATH', '')}"
    # Only a failure may count as bad, because other tests change the load during the retest.
    values = options(ranks_per_node=3, device="cpu", timeout=6, iterations=100, tolerance=0.99)
    command = cli("run", "node_pairs", "--out", "o", *values, env={"PYTHONPATH": path})
    command.finish(0).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/node_pairs")
    pairs, links = result.tables["pairs"], result.tables["links"]
    assert list(pairs["node_a"] + pairs["node_b"]) == [
        "rank 0rank 1",
        "rank 0rank 2",
        "rank 1rank 2",
    ]
    assert (pairs[["a_to_b_gb_s", "b_to_a_gb_s", "latency_us"]] > 0).all(axis=None)
    (error,) = links["error"].dropna()
    assert "hung for 6 s" in error
    assert {"one-machine", "cpu", "pair-recovered"} <= {found.code for found in result.findings}


def test_the_report_of_1024_nodes_survives_odd_names_and_stays_small(tmp_path, cli):
    odd = {"node5": "$x^$", "node6": "<script>alert(1)</script>", "node7": "n" * 300}
    faults = "lambda *at: 0 if 'node9' in at else slow_nodes({'node5', 'node6', 'node7'})(*at)"
    samples = f"simulate(1024, {faults}, mode='auto').samples.replace({odd!r})"
    write_simulated_notebook(tmp_path / "node_pairs.ipynb", f"Verdicts({samples})")
    cli("run", "node_pairs.ipynb", "--out", "o").finish(3)
    result = rackbook.load(tmp_path / "o/node_pairs")
    problems = {it.subjects[0]: it.code for it in result.findings if it.level == "problem"}
    assert problems == dict.fromkeys(odd.values(), "slow-node") | {"node9": "failed-node"}
    assert (result.status, "4 of 1,024" in result.answer) == ("passed", True)
    assert (result.folder.path / "exclude.txt").read_text() == f"--exclude={'n' * 300},node9\n"
    report = result.folder.report.read_text()
    assert report.count("data:image/png") == 3
    assert "<script>alert" not in report
    assert len(report) < 2e6


@pytest.mark.slow
def test_the_worker_needs_no_pandas():
    code = "import sys; sys.modules['pandas'] = None; import rackbook.node_pairs.worker"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
