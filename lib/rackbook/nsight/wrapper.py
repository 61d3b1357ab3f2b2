"""One rank under `nsys profile`. Whatever goes wrong with the profiling, the job runs."""

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, NoReturn

from rackbook.errors import Error, UsageError
from rackbook.inputs.paths import expand_user
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.values import Seconds, split
from rackbook.launch import processes
from rackbook.nsight import shim
from rackbook.nsight.marks import CAPTURE_RANGE, RANK_VARIABLES, STEPS_VARIABLE
from rackbook.record.folder import safe_name, whole
from rackbook.record.provenance import hostname

_LOCAL_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_METRICS = {  # each option's spellings, the newest first
    "GPU": ("--gpu-metrics-devices=all", "--gpu-metrics-device=all"),
    "network": ("--nic-metrics=true",),
}
_POLL_S = 0.05
_WRITING_S = 1800  # for nsys to write its report, once the job is over
UNKNOWN_OPTION = "unrecognised option"  # as nsys says it


def export_command(nsys: str, report: Path, target: Path, *, sizes: bool = True) -> list[str]:
    """Message sizes are in the blobs, which a default export leaves out and nsys 2024.3 lacks."""
    options = ["--type", "sqlite", *["--include-blobs", "true"] * sizes]
    return [nsys, "export", *options, "--force-overwrite", "true", "-o", str(target), str(report)]


def _span(value: Any) -> range:
    first, dash, last = str(value).replace(":", "-").partition("-")
    with suppress(ValueError):
        if span := range(int(first), int(last if dash else first) + 1):
            return span
    raise UsageError(f"{value!r} is not a number or a range. Write it like 10-14.")


def _ranks(value: Any) -> str | tuple[range, ...]:
    if (word := str(value).strip().lower()) in ("all", "one-per-node"):
        return word
    with suppress(UsageError):
        if spans := tuple(map(_span, split(value))):
            return spans
    raise UsageError(f"{value!r} names no ranks. Write all, one-per-node, or a list like 0,8-15.")


@dataclass(frozen=True, kw_only=True)
class Capture:
    """The options of `rackbook profile`, which explains them."""

    out: str = "captures"
    ranks: Annotated[str | tuple[range, ...], _ranks] = "all"
    delay: Seconds | None = None
    duration: Seconds | None = None
    steps: Annotated[range, _span] | None = None
    metrics: bool = False
    scratch: str | None = None
    nsys: str = "nsys"
    nsys_args: Annotated[tuple[str, ...], tuple] = ()

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.steps and (self.delay or self.duration):
            raise FieldError("steps", "it cannot go with --delay or --duration. Give one window.")

    def chooses(self, rank: int, local_rank: int) -> bool:
        if isinstance(self.ranks, str):
            return self.ranks == "all" or local_rank == 0
        return any(rank in span for span in self.ranks)

    def options(self) -> list[str]:
        options = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--wait=primary"]
        options += [f"--delay={max(1, round(self.delay))}"] if self.delay else []
        options += [f"--duration={max(1, round(self.duration))}"] if self.duration else []
        if self.steps:
            options += ["--capture-range=nvtx", f"--nvtx-capture={CAPTURE_RANGE}"]
            options += ["--capture-range-end=stop"]
        own = {argument.partition("=")[0] for argument in self.nsys_args}
        kept = [option for option in options if option.partition("=")[0] not in own]
        return [*kept, *self.nsys_args, "--kill=none"]


def _number(names: Sequence[str]) -> int:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), 0)


def profile(capture: Capture, command: Sequence[str]) -> int:
    """Run the command, and give its status: negative where a signal ended it.

    A rank that is not chosen, or cannot be profiled, becomes the command and never returns.
    """
    rank, local_rank = _number(RANK_VARIABLES), _number(_LOCAL_VARIABLES)
    if not shutil.which(command[0]):
        hint = "Put `python` before a script." if command[0].endswith(".py") else "Check its path."
        raise UsageError(f"cannot run {command[0]!r}. {hint}")
    if not capture.chooses(rank, local_rank):
        _become(command)
    try:
        if not (nsys := shutil.which(capture.nsys)):
            raise Error(f"{capture.nsys} is not on PATH. Give it with --nsys")
        local = capture.scratch or os.environ.get("SLURM_TMPDIR")
        scratch = Path(tempfile.mkdtemp(prefix="rackbook-", dir=local)).resolve()
    except (Error, OSError) as error:
        _say(rank, f"is not profiled: {error}.")
        _become(command)

    job = _Job(command, scratch)
    base = [nsys, "profile", *capture.options(), f"--output={str(scratch).replace('%', '%%')}/rank"]
    extras = _permitted(nsys, rank, scratch) if capture.metrics and not local_rank else []
    steps = f"{capture.steps[0]}-{capture.steps[-1]}" if capture.steps else ""
    env = {STEPS_VARIABLE: steps, "NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"}
    status = job.run([*base, *extras], env)
    if status is None:
        _say(rank, f"is not profiled: nsys said: {_complaint(job.log.read_text(errors='replace'))}")
        shutil.rmtree(scratch, ignore_errors=True)
        job.raise_signals()
        _become(command)
    try:
        _deliver(nsys, scratch, expand_user(capture.out), rank, bool(capture.steps))
        shutil.rmtree(scratch, ignore_errors=True)
    except (Error, OSError) as error:
        _say(rank, f"left its capture in {scratch} on {hostname()}: {error}")
    return status


def _become(command: Sequence[str]) -> NoReturn:
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and that would be inherited
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}.") from None


def _say(rank: int, text: str) -> None:
    with suppress(OSError):
        print(f"rackbook profile: rank {rank} {text}", file=sys.stderr, flush=True)


def _complaint(output: str) -> str:
    return " ".join(output.partition("usage:")[0].split())[:300] or "nothing"


def _permitted(nsys: str, rank: int, scratch: Path) -> list[str]:
    """The metrics that nsys can collect here. It refuses to start a job with any other."""
    allowed = []
    for kind, spellings in _METRICS.items():
        for option in spellings:
            if UNKNOWN_OPTION not in (refusal := _refusal(nsys, option, scratch)):
                break
        if refusal:
            _say(rank, f"goes on without {kind} metrics. nsys said: {refusal}")
        else:
            allowed.append(option)
    return allowed


def _refusal(nsys: str, option: str, scratch: Path) -> str:
    """What nsys says against an option in a trial, if anything."""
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
        return _complaint((error.output or b"").decode(errors="replace"))
    except OSError as error:
        return str(error)
    return ""


class _Job:
    """The command, under shim.py, under nsys.

    nsys gives a job pipes for its output and exits when a --duration is over, after which the
    job's next print kills it and its status is lost. The shim gives it our own descriptors, and
    leaves its process id and its status in files.
    """

    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self._command, self._scratch, self.log = command, scratch, scratch / "nsys.log"
        self._signals: list[int] = []
        # Under nohup, a hang-up stays ignored.
        self._passed_on = [n for n in shim.SIGNALS if signal.getsignal(n) != signal.SIG_IGN]

    def _noted(self, name: str) -> int | None:
        with suppress(OSError, ValueError):
            return int((self._scratch / name).read_text())
        return None

    def raise_signals(self) -> None:
        """Take those that came for a job that never started."""
        for number in self._passed_on:
            signal.signal(number, signal.SIG_DFL)
        for number in self._signals:
            signal.raise_signal(number)

    def run(self, nsys: list[str], env: dict[str, str]) -> int | None:
        """The command's status, or None if nsys never started it."""
        for number in self._passed_on:
            signal.signal(number, lambda number, _: self._signals.append(number))
        watched, ours = os.pipe()  # the shim sees it close if we are killed
        passed = [fcntl.fcntl(fd, fcntl.F_DUPFD, 100) for fd in (0, 1, 2, watched)]
        starter = [sys.executable, "-I", "-S", shim.__file__, str(self._scratch), *map(str, passed)]
        (self._scratch / "command").write_bytes(b"\0".join(map(os.fsencode, self._command)))
        with self.log.open("w") as log:
            try:
                profiler = subprocess.Popen(
                    [*nsys, *starter],
                    env=os.environ | env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    close_fds=False,  # ours for the shim, and any from an MPI launcher
                    start_new_session=True,  # a signal to our group is for the job, not for nsys
                )
            except OSError as error:
                log.write(str(error))
                return None
            finally:
                for fd in (*passed, watched):
                    os.close(fd)
        while self._noted("status") is None and (profiler.poll() is None or self._is_running()):
            if pid := self._noted("pid"):
                while self._signals:
                    with suppress(ProcessLookupError):
                        os.killpg(pid, self._signals.pop(0))
            time.sleep(_POLL_S)
        with suppress(subprocess.TimeoutExpired):
            profiler.wait(_WRITING_S)
        os.close(ours)
        status = self._noted("status")
        return -signal.SIGKILL if status is None and self._noted("pid") else status

    def _is_running(self) -> bool:
        """The shim holds a lock while it lives. One that is yet to take it finds no command."""
        with suppress(OSError), (self._scratch / "command").open("r+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            file.truncate()
        return False


def _reserve(out: Path, name: str) -> str:
    """A name of its own, even where all of a node's ranks inherit one RANK and end at once."""
    out.mkdir(parents=True, exist_ok=True)
    for stem in chain([name], (f"{name}.{number}" for number in count(2))):
        if not (out / f"{stem}.sqlite").exists():
            with suppress(FileExistsError):
                (out / f"{stem}.nsys-rep").touch(0o600, exist_ok=False)
                break
    return stem


def _deliver(nsys: str, scratch: Path, out: Path, rank: int, by_steps: bool) -> None:
    """Move the report to `out`, then its export. Neither replaces an earlier job's."""
    report, export = scratch / "rank.nsys-rep", scratch / "rank.sqlite"
    if not report.exists():
        hint = "Does its loop use mark_steps, and get that far?" if by_steps else ""
        said = processes.last_line(scratch / "nsys.log")
        _say(rank, f"has no capture: the job ended first, or nsys failed. {hint or said}".strip())
        return
    stem = _reserve(out, f"rank{rank:04}-{safe_name(hostname())}")

    def copy(source: Path) -> Path:
        with whole(target := out / f"{stem}{source.suffix}") as temporary:
            temporary.touch(0o600)  # it holds the environment
            shutil.copyfile(source, temporary)
        return target

    kept = copy(report)
    quiet = subprocess.DEVNULL
    exporting = export_command(nsys, report, export)
    if subprocess.run(exporting, stdin=quiet, stdout=quiet, stderr=quiet).returncode:
        by_hand = shlex.join(export_command("nsys", kept, kept.with_suffix(".sqlite")))
        _say(rank, f"wrote {kept}, which this nsys could not export. With a newer one: {by_hand}")
    else:
        _say(rank, f"wrote {copy(export)}")
