"""Run folders of a check's stages on made-up GPU nodes, whose right verdict is known."""

from pathlib import Path

import pandas as pd

import rackbook
from rackbook.check import Acceptance, diagnose, price, read_stages
from rackbook.inputs.nccl_conventions import bus_factor
from rackbook.record import tables
from rackbook.record.exclusion import write_exclude
from rackbook.record.folder import Folder
from rackbook.record.result import Result
from rackbook.record.secrets import Secrets
from rackbook.training import Training, predict_step

HOSTS = ["n1", "n2", "n3", "n4"]
WORK = Training(model="8B", sequence_length=8192).workload("cuda", 8)


def write(name, hosts, findings=(), status="passed", exclude=(), lost=(), **saved):
    result = Result(Folder(Path("run", name)), name.partition("-")[0], status)
    result.environment = {"hosts": list(hosts), "device": "cuda", "launcher": "slurm", "lost": lost}
    result.findings, result.error = list(findings), None if status == "passed" else "it broke."
    result.save()
    write_exclude(result.folder.path, exclude)
    for table, rows in saved.items():
        tables.save(result.folder, table, rows, Secrets({}))
    return result


def problem(code, *subjects, level="problem"):
    return rackbook.Finding(level, code, f"This is {code}. Check {code}.", list(subjects))


def health(hosts=HOSTS, slow=None):
    ratios = [(slow or {}).get(host, 1.0) for host in hosts]
    devices = pd.DataFrame(
        {"host": hosts, "model": "H100", "gemm_ratio": ratios, "memory_ratio": 1}
    )
    findings = [problem("slow-device", host) for host in slow or ()]
    return write("node_health", hosts, findings, exclude=slow or (), devices=devices)


def pairs(hosts=HOSTS, slow=None):
    rows = [
        (a, b, min((slow or {}).get(it, 1.0) for it in (a, b)))
        for a, b in zip(hosts * 2, [*hosts[1:], *hosts, hosts[0]], strict=True)
    ]
    table = pd.DataFrame(rows, columns=["node_a", "node_b", "share"])
    table["verdict"] = table["share"].map(lambda share: "ok" if share == 1 else "slow")
    findings = [problem("slow-node", host) for host in slow or ()]
    return write("node_pairs", hosts, findings, exclude=slow or (), pairs=table)


def collectives(hosts=HOSTS, gb_s=380, name="collectives"):
    verdict = "healthy" if gb_s > 360 else "broken"
    row = {"collective": "all_reduce", "busbw_gb_s": gb_s, "expected_low_gb_s": 360, "ranks": 32}
    findings = [problem("below-link-rate", "all_reduce")] * (verdict != "healthy")
    return write(name, hosts, findings, verdicts=pd.DataFrame([row | {"verdict": verdict}]))


def training(hosts=HOSTS, gb_s=380, slow=None, name="training"):
    """A step that takes exactly as long as the forecast's formula says."""
    nodes, slowdown = len(hosts), 1 / min((slow or {"": 1}).values())
    setup = vars(WORK) | {"model": "8B", "parameters": WORK.parameters, "nodes": nodes}
    setup |= {"tokens_per_rank": 8192, "measured": True, "link_gbit_s": 3200, "memory_bytes": 1e11}
    times = [
        (kind, 8 * nodes, nodes, size, bus_factor(kind, 8 * nodes) * size / gb_s / 1e3)
        for kind in ("all_gather", "reduce_scatter")
        for size in (1 << power for power in range(10, 35, 4))
    ]
    phases = {"forward_ms": 400 * slowdown, "backward_ms": 800 * slowdown, "optimizer_ms": 0}
    summary = {"parallelism": "fsdp", "nodes": nodes, "compute_ms": 1200 * slowdown, **phases}
    saved = {
        "workload": pd.DataFrame([setup]),
        "summary": pd.DataFrame([summary]),
        "collectives": pd.DataFrame(
            times, columns=["collective", "ranks", "nodes", "bytes", "time_us"]
        ),
        "ranks": pd.DataFrame(
            {"host": hosts, "slowdown": [1 / (slow or {}).get(it, 1) for it in hosts]}
        ),
    }
    saved["summary"]["step_ms"] = step_ms = predict_step(saved, "fsdp", nodes)["step_ms"]
    write(name, hosts, [problem("slow-rank", host) for host in slow or ()], **saved)
    return step_ms


def judge():
    run = rackbook.start("check", acceptance := Acceptance(runs="run"))
    diagnosis = diagnose(read_stages(acceptance, run))
    return diagnosis, price(diagnosis, predict_step), run
