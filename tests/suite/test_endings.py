"""However a run ends: a true status, no process left, the samples kept, and the cause on top."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import rackbook
from support import (
    ENDLESS,
    RACKBOOK,
    need,
    rank_pids,
    stop_halfway,
    wait_until,
    with_torch_loaded,
    words_of,
    write_benchmark,
    write_notebook,
)

UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


def ended(command, folder, status, cause):
    command.finish(1).assert_nothing_is_left()
    result = rackbook.load(folder)
    assert (result.status, cause in result.error) == (status, True), result.error
    assert result.error in words_of(folder / "report.html").partition("</header>")[0]
    assert result.error in command.output
    return result


@pytest.fixture
def measuring(tmp_path, cli):
    """A run whose two ranks have each recorded three samples, and go on."""

    def start(*arguments):
        write_benchmark(tmp_path / "own.ipynb")
        return cli("run", "own", "--out", "o", *arguments), rank_pids(tmp_path)

    return start


def assert_kept(result, shown="shown: 6 samples"):
    samples = result.tables["samples"]
    assert (len(samples), samples["complete"].any()) == (6, False)
    assert shown in result.folder.report.read_text()


def test_one_notebooks_failure_does_not_stop_the_next(tmp_path, cli):
    start = "import rackbook, pandas\nrun = rackbook.start('x')\n"
    write_notebook(
        tmp_path / "a.ipynb", start + "run.save('t', pandas.DataFrame({'v': [1]}))", "1/0"
    )
    write_notebook(tmp_path / "b.ipynb", "import sys; sys.exit(0)", "print('unreached')")
    write_notebook(tmp_path / "c.ipynb", "import os; os._exit(0)")
    write_notebook(tmp_path / "d.ipynb", start + "run.skip('it needs a unicorn')", "1/0")
    write_notebook(
        tmp_path / "e.ipynb", "import subprocess as s; s.Popen(['setsid', 'sleep', '99'])"
    )
    command = cli("run", *"abcde", "--out", "o")
    assert len(ended(command, tmp_path / "o/a", "failed", "ZeroDivisionError").tables["t"]) == 1
    ended(command, tmp_path / "o/b", "failed", "sys.exit(0)")
    ended(command, tmp_path / "o/c", "failed", "the kernel exited with status 0")
    ended(command, tmp_path / "o/d", "skipped", "it needs a unicorn")
    assert rackbook.load(tmp_path / "o/e").status == "passed"
    index = (tmp_path / "o/index.html").read_text()
    assert all(f'href="{name}/report.html"' in index for name in "abcde")


def test_a_kernel_can_still_flush_its_output_while_it_answers_the_request_to_end(tmp_path, cli):
    cell = """
import pathlib, signal, sys, threading, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def flush(sender=sys.stdout.pub_thread.thread, note=pathlib.Path("sender"), sleep=time.sleep,
          current=threading.current_thread):
    if current().name == "Control":
        sleep(1)
        note.write_text("alive" if sender.is_alive() else "stopped")
sys.stdout.flush = flush
"""
    write_notebook(tmp_path / "own.ipynb", cell)
    cli("run", "own", "--out", "o").finish(0)
    assert (tmp_path / "sender").read_text() == "alive"


def test_a_killed_rank(tmp_path, measuring):
    command, pids = measuring()
    os.kill(pids[1], signal.SIGKILL)
    result = ended(command, tmp_path / "o/own", "failed", "was killed (signal 9) during the long")
    assert result.error.startswith("rank 1 on ")
    assert_kept(result)


def test_a_frozen_rank(tmp_path, cli):
    worker = """
def worker(rank):
    import os, signal, torch.distributed as dist
    rank.join()
    for step in range(3):
        rank.record(step=step)
    rank.progress("the barrier")
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()
"""
    write_benchmark(tmp_path / "own.ipynb", with_torch_loaded(worker))
    command = cli("run", "own", "--out", "o", "-p", "timeout=10")
    result = ended(command, tmp_path / "o/own", "failed", "froze during the barrier")
    assert result.error.startswith("rank 1 on ")
    assert_kept(result)


def test_a_dead_kernel(tmp_path, measuring):
    command, pids = measuring()
    psutil.Process(pids[0]).parent().kill()
    result = ended(command, tmp_path / "o/own", "failed", "the kernel was killed (signal 9)")
    assert_kept(result, shown='id="samples"')


@pytest.mark.parametrize(("how", "cause"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")])
def test_an_interrupt_ends_the_run_and_resume_takes_it_up(tmp_path, measuring, cli, how, cause):
    write_notebook(tmp_path / "later.ipynb", "1")
    command, _ = measuring("later")
    os.killpg(command.process.pid, how)
    assert_kept(ended(command, tmp_path / "o/own", "interrupted", cause))
    assert not (tmp_path / "o/later").exists()
    assert "not run" in (tmp_path / "o/index.html").read_text()
    if how == signal.SIGTERM:
        (tmp_path / "enough").touch()
        cli("resume", "o").finish(0)
        statuses = [
            rackbook.load(tmp_path / "o" / n).status for n in ("own", "own.attempt-1", "later")
        ]
        assert statuses == ["passed", "interrupted", "passed"]


def test_a_second_ctrl_c_ends_a_cell_that_will_not_stop(tmp_path, cli):
    deaf = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nopen('in', 'w')\ntime.sleep(99)"
    write_notebook(tmp_path / "deaf.ipynb", deaf)
    command = cli("run", "deaf", "--out", "o")
    wait_until((tmp_path / "in").exists)
    command.process.send_signal(signal.SIGINT)
    wait_until((tmp_path / "o/index.html").exists)  # both pages are there in case SIGKILL follows
    assert "Ctrl-C" in (tmp_path / "o/deaf/report.html").read_text()
    command.process.send_signal(signal.SIGINT)
    ended(command, tmp_path / "o/deaf", "interrupted", "Ctrl-C")


def test_what_a_stopping_kernel_saves_leaves_the_runners_cause_in_place(tmp_path, cli):
    cell = """
import os, time, rackbook
runner = os.getppid()
run = rackbook.start("own")
with run.measuring():
    open("in", "w")
    time.sleep(99)
while not os.path.exists("o/index.html"):  # the runner has written its cause by then
    time.sleep(0.05)
run.add(rackbook.Finding("info", "last", "Found on the way out."))
os.kill(runner, 9)
"""
    write_notebook(tmp_path / "own.ipynb", cell)
    command = cli("run", "own", "--out", "o")
    wait_until((tmp_path / "in").exists)
    command.process.terminate()
    command.finish(-signal.SIGKILL).assert_nothing_is_left()
    result = ended(cli("status", "o"), tmp_path / "o/own", "interrupted", "SIGTERM")
    assert [found.code for found in result.findings] == ["last"]


def test_after_the_runner_itself_is_killed_status_tells_the_truth(tmp_path, measuring, cli):
    command, _ = measuring()
    assert "another run is writing" in cli("run", "own", "--out", "o").finish(2).output
    command.process.kill()
    command.finish().assert_nothing_is_left()
    result = ended(cli("status", "o"), tmp_path / "o/own", "failed", "was killed")
    assert_kept(result, shown='id="samples"')


def test_a_runner_killed_while_it_tidies_up_keeps_its_cause_and_samples(tmp_path, measuring, cli):
    command, _ = measuring()
    runner = stop_halfway(tmp_path / "o/own")
    runner.kill()
    command.finish().assert_nothing_is_left()
    result = ended(cli("status", "o"), tmp_path / "o/own", "interrupted", "SIGTERM")
    assert_kept(result, shown='id="samples"')


def test_cancel_brings_the_index_up_to_date_with_a_runner_killed_while_tidying(
    tmp_path, measuring, cli
):
    command, _ = measuring()
    stop_halfway(tmp_path / "o/own").kill()
    command.finish().assert_nothing_is_left()
    cli("cancel", "o").finish(0)
    assert "SIGTERM" in words_of(tmp_path / "o/index.html")


def test_sigterm_to_plain_papermill_keeps_the_samples_of_ranks_that_are_slow_to_stop(
    tmp_path, spawn
):
    deaf = "pathlib, signal, time\n    signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    write_benchmark(tmp_path / "own.ipynb", ENDLESS.replace("pathlib, time", deaf))
    command = spawn(sys.executable, "-m", "papermill", "own.ipynb", "out.ipynb")
    rank_pids(tmp_path)
    command.process.terminate()
    command.finish().assert_nothing_is_left()
    result = rackbook.load(next(tmp_path.glob("outputs/*/own")))
    assert (result.status, len(result.tables["samples"])) == ("interrupted", 6)


@pytest.fixture
def on_tmpfs(tmp_path, spawn):
    """Run with a real small file system at `disk`, and keep a copy of what it held."""
    (tmp_path / "disk").mkdir()
    mount = [*UNSHARE, "mount", "-t", "tmpfs", "none", "disk"]
    need(sys.platform == "linux" and not subprocess.run(mount).returncode, "cannot mount a tmpfs")
    script = 'mount -t tmpfs -o "$0" none disk && "$@"; status=$?; cp -r disk copy; exit $status'
    return lambda options, *command: spawn(
        *UNSHARE, "sh", "-c", script, options, *RACKBOOK, *command
    )


def test_a_disk_that_fills_up(tmp_path, on_tmpfs):
    worker = "def worker(rank):\n    while True:\n        rank.record(text='x' * 5000)"
    write_benchmark(tmp_path / "own.ipynb", worker)
    command = on_tmpfs("size=2m", "run", "own", "--out", "disk")
    result = ended(command, tmp_path / "copy/own", "failed", "no space left on device")
    assert "--out" in result.error
    assert list(result.folder.path.rglob("*.jsonl")) or len(result.tables["samples"])


@pytest.mark.parametrize(("options", "cause"), [("ro", "read-only"), ("size=4k", "no space left")])
def test_a_folder_that_cannot_be_written(on_tmpfs, options, cause):
    output = on_tmpfs(options, "run", "collectives", "--out", "disk/o").finish(1).output
    assert cause in output
    assert "--out" in output


def test_a_full_disk_keeps_its_result_and_a_read_only_one_shows_it(tmp_path, on_tmpfs, spawn):
    write_notebook(tmp_path / "good.ipynb", "pass")
    write_notebook(tmp_path / "bad.ipynb", "1 / 0")
    script = """
        mount -t tmpfs -o size=4m none disk
        "$@" run good --out disk/good; "$@" run bad --out disk/bad
        cat /dev/zero >disk/filler
        "$@" resume disk/bad; echo "resume: $?"
        mount -o remount,ro disk
        "$@" status disk/good; echo "status: $?"
        cp -r disk/bad copy
    """
    output = spawn(*UNSHARE, "sh", "-c", script, "-", *RACKBOOK).finish(0).output
    assert {"resume: 1", "status: 0"} <= set(output.splitlines())
    assert "ZeroDivisionError" in rackbook.load(tmp_path / "copy/bad").error


def test_of_runs_that_start_together_only_one_gets_the_folder(tmp_path, cli):
    cell = "import os, time\nwhile not os.path.exists('enough'): time.sleep(0.1)"
    write_notebook(tmp_path / "own.ipynb", cell, parameters="number = 0")
    runs = [cli("run", "own", "--out", "o", "-p", f"number={number}") for number in range(3)]
    wait_until(lambda: sum(run.process.poll() == 2 for run in runs) == 2)
    (tmp_path / "enough").touch()
    statuses = [run.finish().process.returncode for run in runs]
    assert rackbook.load(tmp_path / "o/own").parameters == {"number": statuses.index(0)}
