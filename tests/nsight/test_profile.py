"""`rackbook profile`, around the real nsys."""

import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from nsight import documented
from rackbook import nsight
from rackbook.errors import UsageError
from rackbook.nsight.wrapper.export import _reserve
from rackbook.nsight.wrapper.options import Capture
from support import ON_PATH, need, shown, wait_until

# Without pandas, as in a training job's container.
WRAPPER = "import sys; sys.modules['pandas'] = None; from rackbook.cli import main; main()"
TRAINING = """
import sys; sys.modules['pandas'] = None
import nvtx, time
from rackbook.nsight import mark_steps
for epoch in range(2):
    for batch in mark_steps(range(4)):
        with nvtx.annotate(f"work {4 * epoch + batch}"):
            time.sleep(0.02)
print("trained", file=sys.stderr)
sys.exit(7)
"""
WAITING = """
import pathlib, signal, time
signal.signal(signal.SIGUSR1, lambda *_: print("checkpoint", flush=True))
pathlib.Path("ready").touch()
while not pathlib.Path("enough").exists():
    time.sleep(0.05)
print("still here", flush=True)
raise SystemExit(5)
"""


@pytest.fixture
def profile(spawn):
    def start(*options, job, **env):
        command = [sys.executable, "-c", job]
        return spawn(sys.executable, "-c", WRAPPER, "profile", *options, "--", *command, env=env)

    return start


def test_chosen_steps_are_captured_and_the_job_runs_to_its_own_end(nsys, profile, tmp_path):
    need(find_spec("nvtx"), "the nvtx package is not installed")
    (tmp_path / "local").mkdir()
    options = ["--steps=3-5", "--ranks=0,4-7", "--metrics", "--scratch=local"]
    command = profile(*options, job=TRAINING, RANK="5", LOCAL_RANK="0").finish(7)
    assert "trained" in command.output
    assert "Generat" not in command.output  # nsys's progress is not passed on
    report, export = sorted((tmp_path / "captures").iterdir())
    assert (report.suffix, export.suffix, export.name[:9]) == (".nsys-rep", ".sqlite", "rank0005-")
    assert export.stat().st_mode & 0o077 == 0
    assert not list((tmp_path / "local").iterdir())
    for captured in (nsight.read(tmp_path / "captures"), nsight.read(report)):
        assert list(captured.ranks["rank"]) == [5]
        ranges = captured.summary("ranges").set_index("name")["count"]
        assert set(ranges.filter(like="work").index) == {"work 3", "work 4", "work 5"}
        assert ranges["step"] == 3
    command.assert_nothing_is_left()


def test_the_torchrun_command_of_the_docs_captures_each_ranks_steps(nsys, spawn, tmp_path):
    need(find_spec("nvtx"), "the nvtx package is not installed")
    documented.write_training(tmp_path)
    spawn(*shown("nsight.md", "torchrun"), env=ON_PATH).finish(0)
    steps = nsight.read("captures").summary("ranges", by_rank=True).query("name == 'step'")
    assert steps[["rank", "count"]].to_numpy().tolist() == [[0, 20], [1, 20]]


def test_the_job_outlives_a_duration_with_its_output_signals_and_status(nsys, profile, tmp_path):
    command = profile("--duration=1", job=WAITING, TMPDIR=str(tmp_path))
    wait_until(lambda: Path("ready").exists() and list(tmp_path.glob("rackbook-*/rank.nsys-rep")))
    wait_until(lambda: not psutil.Process(command.process.pid).children())  # nsys has exited
    command.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: "checkpoint" in command.output)
    Path("enough").touch()
    assert "still here" in command.finish(5).output
    assert len(list(tmp_path.glob("captures/rank0000-*"))) == 2
    command.assert_nothing_is_left()


def test_the_job_outlives_a_profiler_that_is_killed(nsys, profile, tmp_path):
    command = profile(job=WAITING, TMPDIR=str(tmp_path))
    wait_until(Path("ready").exists)
    (profiler,) = psutil.Process(command.process.pid).children()
    profiler.kill()
    wait_until(lambda: not profiler.is_running())
    Path("enough").touch()
    assert "still here" in command.finish(5).output


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_that_ends_the_wrapper_ends_the_job(nsys, profile, tmp_path, how):
    command = profile(job=WAITING, TMPDIR=str(tmp_path))
    wait_until(Path("ready").exists)
    command.process.send_signal(how)
    command.finish(-how).assert_nothing_is_left()
    assert bool(list(tmp_path.glob("captures/*.sqlite"))) == (how == signal.SIGTERM)


def test_another_rank_becomes_the_command_untouched(profile):
    job = "import os; print(os.getpid(), [name for name in os.environ if 'NSYS' in name])"
    command = profile("--ranks=one-per-node", job=job, SLURM_PROCID="3", SLURM_LOCALID="1")
    assert command.finish(0).output == f"{command.process.pid} []\n"
    assert not Path("captures").exists()


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--nsys=absent", "absent is not on PATH"),
        ("--nsys-arg=--no-such-option", "no-such-option"),
        ("--scratch=absent", "is not profiled"),
        ("--out=/proc/captures", "/proc/captures"),
        ("--delay=1h", "has no capture"),
    ],
)
def test_when_profiling_fails_the_job_runs_once_all_the_same(nsys, profile, option, complaint):
    job = "print('the job ran'); raise SystemExit(4)"
    output = profile(option, job=job, TMPDIR=str(Path.cwd())).finish(4).output
    assert (output.count("the job ran"), complaint in output) == (1, True), output


OTHER_NSYS = """#!/bin/sh
for word; do
    case $word in {refused}) echo "{complaint} '$word'"; exit 1;; esac
done
case "$*" in *--trace=none*) exit 0;; esac
echo "$@" > options
echo "Collecting data..."; echo "WARNING: the driver is too new"
while [ "${{1#--output}}" = "$1" ]; do shift; done; shift
exec "$@"
"""


@pytest.mark.parametrize(
    ("refused", "complaint", "used"),
    [
        (
            "--nic-metrics=true",
            "Illegal argument",
            {"--nic-metrics=lf", "--cuda-event-trace=false"},
        ),
        ("--nic-metrics=lf|--cuda-event-trace=*", "unrecognised option", {"--nic-metrics=true"}),
    ],
)
def test_each_nsys_gets_options_that_it_accepts_and_its_warnings_are_kept(
    profile, tmp_path, refused, complaint, used
):
    (nsys := tmp_path / "nsys").write_text(OTHER_NSYS.format(refused=refused, complaint=complaint))
    nsys.chmod(0o755)
    output = profile(f"--nsys={nsys}", "--metrics", job="print('the job ran')").finish(0).output
    options = Path("options").read_text().split()
    assert {word for word in options if word.startswith(("--nic", "--cuda-event"))} == used
    assert output.count("the job ran") == 1
    assert "the driver is too new" in output and "Collecting data" not in output


@pytest.mark.parametrize(
    "options",
    [{"ranks": "3-1"}, {"ranks": ""}, {"steps": "ten"}, {"steps": "1-2", "delay": "5"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Capture(**options)


def test_unprofiled_the_helper_only_passes_batches_on():
    assert list(nsight.mark_steps("abc")) == ["a", "b", "c"]


def test_ranks_with_one_number_each_get_a_name_of_their_own(tmp_path):
    names = [_reserve(tmp_path / "out", "rank0000-node1") for _ in range(2)]
    assert names == ["rank0000-node1", "rank0000-node1.2"]
