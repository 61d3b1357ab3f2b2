"""Real processes on this machine."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil

import rackbook
from support import wait_until


def test_on_one_machine_a_child_that_freezes_costs_one_measurement(tmp_path, cli):
    values = ["ranks_per_node=3", "device=cpu", "timeout=6", "iterations=100"]
    command = cli("run", "node_pairs", "--out", "o", *(f"-p{value}" for value in values))

    def forked():
        ranks = []
        for process in command.survivors():
            with suppress(psutil.Error):
                ranks += process.children() if "node_pairs.worker" in process.cmdline()[-1] else []
        return ranks

    wait_until(forked)[0].send_signal(signal.SIGSTOP)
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


def test_the_worker_needs_no_pandas():
    code = "import sys; sys.modules['pandas'] = None; import rackbook.node_pairs.worker"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
