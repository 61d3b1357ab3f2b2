"""Run one rank under `nsys profile`. If profiling fails, the job still runs."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rackbook.errors import Error, UsageError
from rackbook.inputs.paths import expand_user
from rackbook.nsight.wrapper.export import UNKNOWN_OPTION, deliver, log
from rackbook.nsight.wrapper.marks import RANK_VARIABLES, STEPS_VARIABLE
from rackbook.nsight.wrapper.options import Capture
from rackbook.nsight.wrapper.process import JobProcess
from rackbook.record.provenance import hostname

_LOCAL_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_METRICS = {  # the spellings of each option, newest first
    "GPU": ("--gpu-metrics-devices=all", "--gpu-metrics-device=all"),
    "network": ("--nic-metrics=lf", "--nic-metrics=true"),
}
_WRONG_SPELLING = re.compile(f"{UNKNOWN_OPTION}|illegal|invalid", re.IGNORECASE)
# nsys 2025.1 traces CUDA events by default, which can add false dependencies between streams.
# Older versions refuse the option.
_EVENT_TRACE = "--cuda-event-trace"
_ROUTINE = re.compile(  # what nsys prints during any capture
    r"$|\[\d+/\d+\]|/|Generat(ing|ed)|Collecting data|Processing|Capture range (started|ended)"
)
_MAX_MESSAGES = 10


def _number(names: Sequence[str]) -> int:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), 0)


def run_profiled(capture: Capture, command: Sequence[str]) -> int:
    """Run the command, and return its exit status, which is negative if a signal ended it.

    On a rank that is not selected or cannot be profiled, the command replaces this process, and the
    function never returns.
    """
    rank, local_rank = _number(RANK_VARIABLES), _number(_LOCAL_VARIABLES)
    if not shutil.which(command[0]):
        hint = "Put `python` before a script." if command[0].endswith(".py") else "Check its path."
        raise UsageError(f"cannot run {command[0]!r}. {hint}")
    if not capture.chooses(rank, local_rank):
        _exec(command)
    try:
        if not (nsys := shutil.which(capture.nsys)):
            raise Error(f"{capture.nsys} is not on PATH. Pass its path with --nsys")
        local = capture.scratch or os.environ.get("SLURM_TMPDIR")
        scratch = Path(tempfile.mkdtemp(prefix="rackbook-", dir=local)).resolve()
    except (Error, OSError) as error:
        log(rank, f"is not profiled: {error}.")
        _exec(command)

    job = JobProcess(command, scratch)
    output = f"--output={str(scratch).replace('%', '%%')}/rank"
    extras = _available_metrics(nsys, rank, scratch) if capture.metrics and not local_rank else []
    steps = f"{capture.steps[0]}-{capture.steps[-1]}" if capture.steps else ""
    env = {STEPS_VARIABLE: steps, "NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"}
    for optional in ([*extras, f"{_EVENT_TRACE}=false"], extras):
        status = job.run([nsys, "profile", *capture.options(optional), output], env)
        said = job.messages()
        if status is not None or _EVENT_TRACE.lstrip("-") not in _nsys_error(said):
            break
    if status is None:
        log(rank, f"is not profiled. nsys reported: {_nsys_error(said)}")
        shutil.rmtree(scratch, ignore_errors=True)
        job.raise_signals()
        _exec(command)
    lines = dict.fromkeys(line.strip() for line in said.splitlines())
    for line in [line for line in lines if not _ROUTINE.match(line)][:_MAX_MESSAGES]:
        log(rank, f"got a message from nsys: {line}")
    try:
        deliver(nsys, scratch, expand_user(capture.out), rank, bool(capture.steps))
        shutil.rmtree(scratch, ignore_errors=True)
    except (Error, OSError) as error:
        log(
            rank,
            f"could not copy its capture, which is still in {scratch} on {hostname()}: {error}",
        )
    return status


def _exec(command: Sequence[str]) -> NoReturn:
    for name in ("SIGPIPE", "SIGXFSZ"):  # the command must not inherit Python's SIG_IGN
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}.") from None


def _nsys_error(output: str) -> str:
    return " ".join(output.partition("usage:")[0].split())[:300] or "no message"


def _available_metrics(nsys: str, rank: int, scratch: Path) -> list[str]:
    """The options for the metrics that nsys can collect here. With others, it refuses to start."""
    allowed = []
    for kind, spellings in _METRICS.items():
        for option in spellings:
            if not _WRONG_SPELLING.search(error := _trial_error(nsys, option, scratch)):
                break
        if error:
            log(rank, f"continues without {kind} metrics. nsys reported: {error}")
        else:
            allowed.append(option)
    return allowed


def _trial_error(nsys: str, option: str, scratch: Path) -> str:
    """Try an option on a trivial command, and return the error from nsys, if there is one."""
    trial = [nsys, "profile", "--trace=none", "--sample=none", option, "-f", "true"]
    try:
        subprocess.run(
            [*trial, f"--output={scratch}/trial", "true"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=60,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        return _nsys_error((error.output or b"").decode(errors="replace"))
    except OSError as error:
        return str(error)
    return ""
