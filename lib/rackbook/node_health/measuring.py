"""Run the test on the run's ranks, and run it again if any device is a suspect."""

import json
from contextlib import suppress

import pandas as pd

from rackbook.errors import Error
from rackbook.node_health import speed
from rackbook.node_health.findings import nodes_to_exclude
from rackbook.node_health.inspection import Snapshot
from rackbook.node_health.observations import Observations
from rackbook.node_health.spec import HealthCheck
from rackbook.record.exclusion import write_exclude
from rackbook.record.result import load
from rackbook.record.shared_findings import incomplete, measured_on_cpu
from rackbook.run import Run

_WORKER = "rackbook.node_health.worker:main"
_ROUNDS = 24
_LONGEST_RETEST_S = 60


def measure(check: HealthCheck, run: Run) -> Observations:
    """Load and inspect every device of the run's nodes. If one seems slow, retest all of them.

    The result holds the tables `rounds`, `gpus`, `ports`, `xids`, `storage`, `evidence` and
    `not_checked`. Pass it to `device_table`, `explain` and `metrics`.
    """
    with run.measuring():
        run.cluster()
    try:
        run.raise_if_failed()
    except Error:  # a node with a missing GPU stops the launch, but is still a result
        hosts = [node["host"] for node in run.environment.get("nodes", [])]
        write_exclude(
            run.folder, nodes_to_exclude(load(run.folder).findings, hosts), run.job.launcher
        )
        raise
    on_cpu = run.environment["device"] == "cpu"
    seconds = check.burn_in or (3 if on_cpu else 10)
    tolerance = check.tolerance or (speed.CPU_TOLERANCE if on_cpu else speed.GPU_TOLERANCE)

    storage = {"storage": check.storage, "storage_bytes": check.storage_bytes}
    samples = run.launch(_WORKER, {"seconds": seconds, "rounds": _ROUNDS, **storage})
    samples = samples.assign(retest=False)
    seen = from_samples(samples, tolerance)
    if len(seen.tested) and seen.tested["error"].notna().all():
        with run.measuring():  # this fails the run, and lets the notebook show the inspection
            raise Error(f"the load failed on every device: {seen.tested['error'].iloc[0]}")
    if speed.needs_retest(seen.speeds):
        retest = {"seconds": min(2 * seconds, _LONGEST_RETEST_S), "rounds": 2 * _ROUNDS}
        with suppress(Error):  # after a failure, the results so far are still shown
            again = run.launch(_WORKER, retest).assign(retest=True)
            seen = from_samples(pd.concat([samples, again], ignore_index=True), tolerance)

    seen.findings += load(run.folder).findings
    if not seen.rounds["complete"].all():
        seen.findings.append(incomplete("warning"))
    if on_cpu:
        seen.findings.append(measured_on_cpu("They use float32, and no GPU was loaded."))
    return seen


def from_samples(samples: pd.DataFrame, tolerance: float) -> Observations:
    texts = samples["snapshot"].dropna() if "snapshot" in samples else []
    return Observations([Snapshot(**json.loads(text)) for text in texts], samples, tolerance)
