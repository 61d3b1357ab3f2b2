"""`rackbook check` on 4 nodes of a test bed, with real faults and without.

Targets: each fault fails the check and names its node and no other. Healthy runs pass, each in
under 5 minutes. The step time promised after a repair is within 20% of the next healthy one.
Usage, as root, with the bed up: check_testbed.py PATH/slurm-testbed|PATH/k8s-testbed OUT [CASE...]
On Kubernetes, use only the cases `link` and `healthy`.
"""

import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

import rackbook
from measuring import on_four_nodes

testbed, out = sys.argv[1], Path(sys.argv[2]).resolve()

# Each case has faults by node. The first node also runs the notebooks, so its death ends the job.
CASES = {
    "healthy": {},
    "link": {"node3": "capped"},
    "compute": {"node2": "stopped"},
    "dies": {"node4": "killed"},
    "first-dies": {"node1": "killed"},
    "two": {"node3": "capped", "node2": "stopped"},
}


def admin(*arguments: str) -> None:
    subprocess.run([testbed, *arguments], check=True, capture_output=True)


def ranks_on(node: str, mark: str) -> list[psutil.Process]:
    wanted = {"BENCHMARK_MARK": mark, "SLURMD_NODENAME": node}
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if wanted.items() <= (process.info["environ"] or {}).items()
        and "boot.py" in " ".join(process.info["cmdline"] or [])
    ]


def stop_half_of_the_time(ranks: list[psutil.Process]) -> None:
    for action in [psutil.Process.suspend, psutil.Process.resume] * 20:
        for rank in ranks:
            with suppress(psutil.Error):
                action(rank)
        time.sleep(0.01)


def run(folder: Path, faults: dict[str, str]) -> int:
    """Run one check. A node is killed once the collectives have started on it."""
    node_of, mark = {fault: node for node, fault in faults.items()}, uuid.uuid4().hex
    if "capped" in node_of:
        admin("limit", node_of["capped"], "200mbit")
    doomed, stopped = node_of.get("killed"), node_of.get("stopped")
    env = os.environ | {"BENCHMARK_MARK": mark}
    command = on_four_nodes(testbed, "check", "--out", str(folder))
    log = folder.with_suffix(".log").open("w")
    try:
        with log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as job:
            while job.poll() is None:
                if doomed and (folder / "collectives/logs/rank-3.log").exists():
                    admin("kill", doomed)
                    doomed = None
                stop_half_of_the_time(ranks_on(stopped, mark) if stopped else [])
        return job.returncode
    finally:
        for fault, undo in [("capped", ["limit", "off"]), ("killed", ["revive"])]:
            if fault in node_of:
                admin(undo[0], node_of[fault], *undo[1:])


out.mkdir(parents=True, exist_ok=True)
promised_ms = None
for number, case in enumerate(sys.argv[3:] or [*reversed(CASES), *["healthy"] * 9], 1):
    start = time.monotonic()
    status = run(folder := out / f"{number}-{case}", CASES[case])
    tables = rackbook.load(folder / "check").tables
    (verdict,) = tables["verdict"].itertuples()
    faults = ", ".join(f"{it.node}: {it.cause}" for it in tables["faults"].itertuples())
    print(
        f"{case}: {verdict.verdict} ({faults}), exit status {status}, in "
        f"{time.monotonic() - start:.0f} s. Step: {verdict.step_ms:.0f} ms, "
        f"and {verdict.healthy_step_ms:.0f} ms once repaired.",
        flush=True,
    )
    if promised_ms and not CASES[case]:
        error = promised_ms / verdict.step_ms - 1
        print(f"  The step that the run before promised differs from it by {error:+.0%}.")
    promised_ms = verdict.healthy_step_ms if CASES[case] else None
