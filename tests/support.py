"""Running rackbook as its users do, and looking at what it leaves."""

import html
import json
import os
import re
import shlex
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
COLLECTIVES = ROOT / "notebooks" / "collectives.ipynb"
RACKBOOK = [sys.executable, "-m", "rackbook"]
ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
TWO_NODES = ["--nodelist", "node[1-2]"]  # named, since Slurm does not always give the first ones

# A worker that records three samples and then goes on until something stops it.
ENDLESS = """
def worker(rank):
    import os, pathlib, time
    for step in range(3):
        rank.record(step=step, time_us=10.0)
    rank.progress("the long step")
    pathlib.Path(f"pid-{rank.index}.tmp").write_text(str(os.getpid()))
    os.rename(f"pid-{rank.index}.tmp", f"pid-{rank.index}")
    while not os.path.exists("enough"):
        rank.progress("the long step")
        time.sleep(0.1)
"""


def need(present, reason):
    """Skip where a real part is absent, except under CI, which must have them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def options(**values):
    return [word for name, value in values.items() for word in ("-p", f"{name}={value}")]


def blocks(page, language):
    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.S)


def commands_in(block):
    return [re.sub(r"\s+#.*", "", line) for line in block.replace("\\\n", "").splitlines()]


def line_with(page, part):
    """The shortest command of a page that has `part` in it."""
    return min((it for it in commands_in("".join(blocks(page, "sh"))) if part in it), key=len)


def shown(page, part, instead=None):
    """A command that the docs show, as words to run. `instead` replaces what only a site has."""
    first, *words = shlex.split(line_with(page, part))
    for old, new in (instead or {}).items():
        words = [word.replace(old, str(new)) for word in words]
    ours = {"rackbook": RACKBOOK, "papermill": [sys.executable, "-m", "papermill"]}
    return [*ours.get(first, [ROOT / first if first.startswith("./") else first]), *words]


def words_of(page):
    """A page with its messages as the terminal prints them, where code stands in backticks."""
    return html.unescape(re.sub("</?code>", "`", page.read_text()))


def everything_in(folder):
    """All the names and all the text that a run folder holds."""
    import pandas as pd

    paths = [path for path in folder.rglob("*") if path.is_file()]
    texts = [
        pd.read_parquet(p).to_csv() if p.suffix == ".parquet" else p.read_text() for p in paths
    ]
    # Enough base64 spells any short word by chance.
    return re.sub(r"iVBORw0KGgo[A-Za-z0-9+/=]+", "(a PNG)", "\n".join([*map(str, paths), *texts]))


class Command:
    """A command in the background, whose descendants can all be found by a mark."""

    def __init__(self, command, cwd, env=None):
        self.mark = uuid.uuid4().hex
        self._log = Path(cwd, f".output-{self.mark}")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env={**os.environ, "TEST_MARK": self.mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, status=None, timeout=420):
        self.process.wait(timeout)
        assert status is None or self.process.returncode == status, self.output
        assert "Traceback" not in self.output or "papermill" in self.process.args, self.output
        return self

    def survivors(self, **variables):
        """Its processes, or those of them that have these values in their environment."""
        wanted = variables | {"TEST_MARK": self.mark}
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if wanted.items() <= (p.info["environ"] or {}).items()]

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.survivors(), 15)


def running(module, processes):
    """Those that run `python -m module`. One that exits or execs meanwhile has no command line."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if module in process.cmdline() else []
    return found


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return value


def rank_pids(folder, ranks=2):
    """The process of each rank of ENDLESS, once all have recorded their samples."""
    paths = [folder / f"pid-{rank}" for rank in range(ranks)]
    wait_until(lambda: all(path.exists() for path in paths))
    return [int(path.read_text()) for path in paths]


def stop_halfway(folder):
    """Send the runner SIGTERM, with its kernel frozen so that it cannot finish tidying up."""
    import rackbook

    runner = psutil.Process(rackbook.load(folder).environment["pid"])
    for child in runner.children():
        child.suspend()
    runner.terminate()
    wait_until(lambda: rackbook.load(folder).status == "interrupted")
    return runner


def write_notebook(path, *sources, parameters=None, **settings):
    def code(source, tags=()):
        cell = {"cell_type": "code", "source": source.strip(), "metadata": {"tags": list(tags)}}
        return cell | {"id": uuid.uuid4().hex[:8], "outputs": [], "execution_count": None}

    cells = [code(parameters, ["parameters"])] if parameters else []
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    document = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": kernel, "rackbook": settings},
        "cells": cells + [code(source) for source in sources],
    }
    path.write_text(json.dumps(document))
    return path


def write_benchmark(path, worker=ENDLESS, parameters=""):
    """A user's own notebook: launch a worker, and then show what it measured."""
    return write_notebook(
        path,
        worker,
        f"import rackbook\nrun = rackbook.start({path.stem!r})\nsamples = run.launch(worker)",
        "print(f'shown: {len(samples)} samples')",
        "run.finish()",
        parameters=f"launches = 1\ntimeout = 60\nranks_per_node = None\n{parameters}",
    )


def with_torch_loaded(worker):
    """A cell that names the worker in a module, whose slow imports count against no `timeout`."""
    Path("own_worker.py").write_text(f"import torch.distributed\n{worker}")
    return 'worker = "own_worker:worker"'


def write_result(folder, values, *, status="passed", findings=(), parameters=None, **environment):
    """A notebook's folder whose metrics are {case: one time a launch}, or a DataFrame of them."""
    import pandas as pd

    from rackbook.record import tables
    from rackbook.record.folder import Folder
    from rackbook.record.result import Result
    from rackbook.record.secrets import Secrets

    result = Result(Folder(Path(folder)), "own", status, parameters=parameters or {})
    result.environment, result.findings = environment, list(findings)
    result.save()
    if isinstance(values, dict):
        rows = [(case, *launch) for case, own in values.items() for launch in enumerate(own)]
        values = pd.DataFrame(rows, columns=["case", "launch", "value"])
        values = values.assign(metric="time_us", unit="µs", better="lower")
    tables.save(result.folder, "metrics", values, Secrets({}))
    return result


def write_timer(path, cell=""):
    """A user's own notebook, whose one figure is its parameter `level`, a little noisy."""
    body = """
import random, pandas as pd, rackbook
run = rackbook.start("timer")
print(level, file=open("order.txt", "a"), flush=True)
draw = random.Random(seed + len(open("order.txt").read()) * drifting)
values = [level * draw.gauss(1, 0.002) for _ in range(launches)]
table = pd.DataFrame({"value": values, "launch": range(launches), "case": "step"})
run.save("metrics", table.assign(metric="time_us", unit="µs", better="lower"))
"""
    parameters = "level = 100\nlaunches = 3\nseed = 0\ndrifting = False"
    return write_notebook(path, body, cell, parameters=parameters)


def nccl_log(rates, collective="all_reduce", ranks=8, nodes=1, gpu="NVIDIA X1", wrong=0, info=()):
    """A run in nccl-tests' current layout, from {bytes: bus bandwidth in GB/s}."""
    from rackbook.inputs.nccl_conventions import REDUCING, ROOTED, bus_factor

    per_node = ranks // nodes
    lines = [f"# Collective test starting: {collective}_perf", "# nThread 1 nGpus 1 minBytes 8"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {100 + rank:6} on {f'7host{rank // per_node}':>10} "
        f"device {rank % per_node:2} [0000:{rank % per_node:02x}:00] {gpu}"
        for rank in range(ranks)
    ]
    lines += [f"7host0:100:100 [0] NCCL INFO {message}" for message in info]
    lines += ["#" + " " * 60 + "out-of-place" + " " * 20 + "in-place"]
    lines += ["#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2]
    redop = "sum" if collective in (*REDUCING, "sendrecv") else "none"
    root = 0 if collective in ROOTED else -1
    for size, busbw in rates.items():
        algbw = busbw / (bus_factor(collective, ranks) or 1)
        half = f"  {size / algbw / 1e3:7.2f}  {algbw:6.2f}  {busbw * (ranks > 1):6.2f}  "
        second = "N/A" if collective in ("alltoall", "sendrecv") else wrong
        start = f"{size:12}  {size // 4:12}  {'float':>8}  {redop:>6}  {root:6}"
        lines.append(f"{start}{half}{wrong:5}{half}{second:>5}")
    lines.append(f"# Out of bounds values : {'2 FAILED' if wrong else '0 OK'}")
    lines.append(f"# Avg bus bandwidth    : {sum(rates.values()) / len(rates):g}")
    return "\n".join(lines) + "\n"


def saturating(plateau, half=1 << 22, powers=range(10, 35)):
    """The curve of a link with a fixed cost for each call."""
    return {1 << power: plateau / (1 + half / (1 << power)) for power in powers}
