"""Compare rackbook with `nsys stats` on a generated capture of 2 million kernels and API calls.

Times are the CPU time of the whole process, including Python's start and imports. The kernel
summary must take at most a quarter of the time of `nsys stats`. The whole analysis must be faster
than the default reports of `nsys stats`, and use under 1 GB. With the argument `ranks`, ten times
as many ranks must take at most ten times as long.
"""

import os
import shutil
import sqlite3
import struct
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import interleaved

STEP, CALL = 2000, 100  # kernels in a step, and from one all-reduce to the next
THREAD = 1 << 48 | 77 << 24 | 77
# Unused columns, so that a row is as wide as a real one.
DETAILS = ["contextId", "streamId", *(f"detail{n}" for n in range(16))]

SUMMARY = """
import sys, rackbook
assert rackbook.nsight.read(sys.argv[1]).kernel_summary()["count"].sum() == int(sys.argv[2])
"""
# Every saved table and finding of the notebook, without the plots.
ANALYSIS = """
import sys
from rackbook import nsight
job = nsight.Analysis(nsight.read(sys.argv[1]))
tables = dict(job.tables())
nsight.explain(job), nsight.answer(job)
assert tables["kernels"]["count"].sum() == int(sys.argv[2])
assert tables["messages"]["kernel_ns"].count() == int(sys.argv[2]) // 100
"""


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


def cost(*command: object) -> Cost:
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # idle BLAS threads would use CPU time
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {command}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def empty_export(folder: Path) -> Path:
    """Export a real capture of an empty program, so that `nsys stats` accepts the file."""
    options = ["--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--export=sqlite"]
    cost("nsys", "profile", *options, f"--output={folder}/empty", "true")
    (folder / "empty.nsys-rep").unlink()
    return folder / "empty.sqlite"


def fill(path: Path, kernels: int, ranks: int) -> None:
    names = [f"void at::native::kernel_{n}<{'float, ' * 20}int>(int, float *)" for n in range(300)]
    names += ["ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096>)"]
    names += ["cudaLaunchKernel_v7000", "ncclAllReduce", "step"]
    nccl, launch, call, step = range(1_000_300, 1_000_304)
    name = f"iif(i % {CALL} = 50, {nccl}, 1000000 + i % {STEP} * 7 % 300)"
    each = f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {kernels})"
    size = struct.pack("<6Q", 1, 2, 16, 32, 0xA, 25 << 20).hex()
    init = struct.pack("<5Qi", 1, 1, 12, 32, 0xA, ranks).hex()
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(f"""
            PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF;
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start INT, end INT, deviceId INT,
                correlationId INT, globalPid INT, demangledName INT, shortName INT,
                mangledName INT, {" INT, ".join(DETAILS)} INT);
            {each} INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT i * 50000 + 30000,
                i * 50000 + 32000 + i % {STEP} * 7 % 300 * 128 + i * 7919 % 251 * 32, 0, i,
                {THREAD - 77}, {name}, {name}, {name}, {", ".join(["256"] * len(DETAILS))}
                FROM n;
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start INT, end INT, eventClass INT,
                globalTid INT, correlationId INT, nameId INT, returnValue INT, callchainId INT);
            {each} INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME SELECT i * 50000 + 1000,
                i * 50000 + 4000 + i * 7919 % 5003, 1, {THREAD}, i, {launch}, 0, NULL FROM n;
            CREATE TABLE NVTX_PAYLOAD_SCHEMA_ENTRIES (domainId, schemaId, type, name, offset);
            INSERT INTO NVTX_PAYLOAD_SCHEMA_ENTRIES VALUES (1, 1, 18, 'NCCL communicator ID', 0),
                (1, 1, 5, 'No. of ranks', 8), (1, 2, 18, 'NCCL communicator ID', 0),
                (1, 2, 22, 'Message size [bytes]', 8);
            CREATE TABLE NVTX_EVENTS (start INT, end INT, eventType INT, text TEXT,
                globalTid INT, textId INT, domainId INT, binaryData);
            INSERT INTO NVTX_EVENTS VALUES (0, 1, 59, 'ncclCommInitRank', {THREAD}, NULL, 1,
                x'{init}');
            {each} INSERT INTO NVTX_EVENTS SELECT i * 50000, i * 50000 + 20000, 59, NULL,
                {THREAD}, {call}, 1, x'{size}' FROM n WHERE i % {CALL} = 50;
            {each} INSERT INTO NVTX_EVENTS SELECT i * 50000, (i + {STEP}) * 50000, 59, NULL,
                {THREAD}, {step}, 0, NULL FROM n WHERE i % {STEP} = 0;
        """)
        db.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(names, 1_000_000))


def medians(contenders: dict[str, partial[Cost]], rounds: int) -> list[Cost]:
    found = []
    for name, costs in interleaved(contenders, rounds).items():
        found.append(Cost(median(c.cpu_s for c in costs), max(c.peak_mb for c in costs)))
        print(f"{name}: {found[-1].cpu_s:.2f} CPU-s, {found[-1].peak_mb:.0f} MB")
    return found


def against_nsys(path: Path, kernels: int = 2_000_000) -> None:
    fill(path, kernels, ranks=2)
    print(f"{path.stat().st_size / 1e6:.0f} MB")
    stats = partial(cost, "nsys", "stats", "--format=csv", path)
    contenders = {
        "rackbook, kernel summary": partial(cost, sys.executable, "-c", SUMMARY, path, kernels),
        "nsys stats, kernel summary": partial(stats, "--report=cuda_gpu_kern_sum"),
        "rackbook, whole analysis": partial(cost, sys.executable, "-c", ANALYSIS, path, kernels),
        "nsys stats, default reports": stats,
    }
    summary, their_summary, analysis, their_reports = medians(contenders, rounds=3)
    print(f"kernel summary: {summary.cpu_s / their_summary.cpu_s:.2f} of nsys stats")
    print(f"whole analysis: {analysis.cpu_s / their_reports.cpu_s:.2f} of its default reports")


def more_ranks(empty: Path, kernels: int = 250_000) -> None:
    contenders = {}
    for ranks in (4, 40):
        (folder := empty.with_name(str(ranks))).mkdir()
        fill(shutil.copy(empty, folder / "rank0.sqlite"), kernels, ranks)
        for rank in range(1, ranks):
            os.link(folder / "rank0.sqlite", folder / f"rank{rank}.sqlite")
        analysis = (sys.executable, "-c", ANALYSIS, folder, kernels * ranks)
        contenders[f"{ranks} ranks of {kernels:,} kernels"] = partial(cost, *analysis)
    few, many = medians(contenders, rounds=3)
    print(f"ten times the ranks: {many.cpu_s / few.cpu_s:.1f} × the time, ", end="")
    print(f"{many.peak_mb / few.peak_mb:.2f} × the memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        (more_ranks if sys.argv[1:] == ["ranks"] else against_nsys)(empty_export(Path(temporary)))
