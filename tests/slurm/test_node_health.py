"""A real fault on the test bed: one node runs only half of the time."""

import time
from contextlib import suppress

import psutil
import pytest

import rackbook

pytestmark = pytest.mark.slurm


def test_a_node_that_is_stopped_half_of_the_time_is_named_and_no_other(tmp_path, cluster):
    job = ["--slurm", "--nodelist", "node[1-3]", "--wait", "--out", "o"]
    command = cluster.cli("run", "node_health", *job)
    deadline = time.monotonic() + 400
    while command.process.poll() is None and time.monotonic() < deadline:
        ranks = []
        for process in command.survivors(SLURMD_NODENAME="node3"):
            with suppress(psutil.Error):
                ranks += [process] if "node_health.worker" in " ".join(process.cmdline()) else []
        for action in [psutil.Process.suspend, psutil.Process.resume] * 20:
            for rank in ranks:
                with suppress(psutil.Error):
                    action(rank)
            time.sleep(0.05)
    cluster.assert_nothing_is_left(command.finish(3))

    result = rackbook.load(tmp_path / "o/node_health")
    problems = [(it.code, it.subjects) for it in result.findings if it.level == "problem"]
    assert problems == [("slow-device", ["node3"])]
    assert (result.folder.path / "exclude.txt").read_text() == "--exclude=node3\n"
    assert len(result.tables["samples_2"]) > 0, "there was no retest"
