"""A job that goes wrong: a true status, a report of what was measured, and nothing left."""

import json
import os
import signal

import pytest

import rackbook
from support import (
    TWO_NODES,
    rank_pids,
    stop_halfway,
    wait_until,
    with_torch_loaded,
    words_of,
    write_benchmark,
    write_notebook,
)

pytestmark = pytest.mark.slurm

# Its ranks talk to each other, so that one's death breaks the others too.
TALKING = """
def worker(rank):
    import os, pathlib, time, torch.distributed as dist
    rank.join()
    for step in range(3):
        rank.record(step=step)
    rank.progress("the long step")
    pathlib.Path(f"pid-{rank.index}.tmp").write_text(str(os.getpid()))
    os.rename(f"pid-{rank.index}.tmp", f"pid-{rank.index}")
    while True:
        rank.progress("the long step")
        dist.barrier()
        time.sleep(0.1)
"""


@pytest.fixture
def submit(tmp_path, cluster):
    def start(*arguments, **worker):
        write_benchmark(tmp_path / "own.ipynb", **worker)
        return cluster.cli("run", "own", "--slurm", *TWO_NODES, "--out", "o", *arguments)

    return start


@pytest.fixture
def ended(tmp_path, cluster):
    def check(command, status, *words, samples=6, exit_status=1):
        cluster.assert_nothing_is_left(command.finish(exit_status))
        result = rackbook.load(tmp_path / "o/own")
        assert result.status == status, result.error
        assert all(word in result.error for word in words), result.error
        assert result.error in words_of(result.folder.report)
        assert result.error in words_of(tmp_path / "o/index.html")
        assert len(result.tables.get("samples", ())) == samples
        return result

    return check


def test_a_killed_rank(tmp_path, submit, ended):
    command = submit("--wait", worker=TALKING)
    os.kill(rank_pids(tmp_path)[1], signal.SIGKILL)
    ended(command, "failed", "rank 1 on node2 was killed", "during the long step")


def test_a_rank_that_hangs(tmp_path, submit, ended):
    command = submit("--wait", "-p", "timeout=8", worker=with_torch_loaded(TALKING))
    os.kill(rank_pids(tmp_path)[1], signal.SIGSTOP)
    ended(command, "failed", "rank 1 on node2 froze")


@pytest.mark.parametrize(
    ("node", "warned"),
    [("node2", False), ("node1", False), ("node1", True)],
    ids=["of a rank", "of the notebook", "of the notebook, after a signal"],
)
def test_a_node_dies(tmp_path, cluster, submit, ended, node, warned):
    command = submit("--wait", worker=TALKING)
    rank_pids(tmp_path)
    if warned:
        stop_halfway(tmp_path / "o/own")
    cluster.admin("kill", node)
    try:
        wait_until(lambda: "own: failed" in command.output, 120)
    finally:
        cluster.admin("revive", node)
    result = ended(command, "failed", node)
    assert ({"node1", "node2"} - {node}).pop() not in result.error


def test_a_node_dies_unnoticed_by_the_ranks_and_the_requeued_job_does_not_pass(
    tmp_path, cluster, submit, ended
):
    submit().finish(0)
    rank_pids(tmp_path)
    (job,) = cluster.jobs()
    cluster.admin("kill", "node2")
    try:
        wait_until(lambda: cluster.ask("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    finally:
        cluster.admin("revive", "node2")
    (tmp_path / "enough").touch()
    cluster.restart(job)
    wait_until(lambda: not cluster.jobs())
    ended(cluster.cli("status", "o"), "failed", "node2")


def test_the_time_limit_comes(tmp_path, submit, ended):
    result = ended(submit("--wait", "--time", "1"), "interrupted", "time limit")
    assert "shown: 6 samples" in result.folder.report.read_text()


def test_scancel_and_then_resume_runs_only_what_has_not_passed(tmp_path, cluster, ended):
    write_notebook(tmp_path / "first.ipynb", "open('runs', 'a').write('x')")
    write_benchmark(tmp_path / "own.ipynb")
    submitted = cluster.cli("run", "first", "own", "--slurm", *TWO_NODES, "--out", "o").finish(0)
    rank_pids(tmp_path)
    assert "RUNNING on node[1-2]" in cluster.cli("status", "o").finish(0).output
    assert "rackbook cancel" in cluster.cli("resume", "o").finish(2).output
    cluster.ask("scancel", *cluster.jobs())
    assert not ended(cluster.cli("status", "o", "--wait"), "interrupted", "cancelled").has_problem
    submitted.assert_nothing_is_left()
    (tmp_path / "enough").touch()
    cluster.cli("resume", "o", "--wait").finish(0)
    assert (tmp_path / "runs").read_text() == "x"


def test_cancel_stops_a_running_job(tmp_path, cluster, submit, ended):
    submitted = submit().finish(0)
    rank_pids(tmp_path)
    ended(cluster.cli("cancel", "o"), "interrupted", "cancelled", exit_status=0)
    submitted.assert_nothing_is_left()


def test_a_waiting_job_shows_its_reason_and_can_be_cancelled(cluster, submit, ended):
    command = submit("--wait", "--sbatch=--hold")
    wait_until(lambda: "PENDING (JobHeld" in command.output)
    cluster.cli("cancel", "o").finish(0)
    ended(command, "interrupted", "CANCELLED", samples=0)


@pytest.mark.parametrize("slow", [False, True], ids=["tidied up", "killed while tidying up"])
def test_a_requeued_job_keeps_its_first_attempt(tmp_path, cluster, submit, slow):
    command = submit("--wait")
    rank_pids(tmp_path)
    (job,) = cluster.jobs()
    runner = slow and stop_halfway(tmp_path / "o/own")
    if runner:
        runner.suspend()
    cluster.ask("scontrol", "requeue", job)
    if runner:
        runner.kill()
    wait_until(lambda: cluster.ask("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    (tmp_path / "enough").touch()
    cluster.restart(job)
    cluster.assert_nothing_is_left(command.finish(0))
    first, second = (rackbook.load(tmp_path / "o" / name) for name in ("own.attempt-1", "own"))
    assert (first.status, len(first.tables["samples"])) == ("interrupted", 6)
    assert second.status == "passed"
    assert (tmp_path / "o/slurm/job-1.log").read_text().count("Running own") == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--nodes", "64"], "can never start"),
        (["--partition", "absent"], "Slurm refused the job: invalid partition"),
    ],
)
def test_a_job_that_cannot_run(submit, ended, arguments, words):
    ended(submit("--wait", *arguments), "failed", words, samples=0)


def test_a_batch_script_that_fails_before_the_notebook(tmp_path, submit, ended):
    (tmp_path / "rackbook.toml").write_text('modules = ["no-such-module"]')
    ended(submit("--wait"), "failed", "module", samples=0)


def test_a_folder_from_another_cluster_leaves_a_job_with_its_id_alone(
    tmp_path, cluster, submit, cli
):
    submit("--wait", "--nodes", "64").finish(1)
    stranger = cluster.ask("sbatch", "--parsable", "--hold", "--wrap=true")
    plan = json.loads((tmp_path / "o/run.json").read_text())
    plan["jobs"][0]["id"] = stranger
    (tmp_path / "o/run.json").write_text(json.dumps(plan))
    assert "own: failed" in cluster.cli("status", "o").finish(1).output
    assert "own: failed" in cli("status", "o", env={"PATH": ""}).finish(1).output
    assert cluster.jobs() == [stranger]
