"""From a survey to its verdicts, on the run's ranks."""

from rackbook.launch import links
from rackbook.node_pairs.spec import Survey
from rackbook.node_pairs.verdicts import Verdicts
from rackbook.record.findings import Finding
from rackbook.report.environment import backend
from rackbook.run import Run


def measure(survey: Survey, run: Run) -> Verdicts:
    """Measure pairs of the run's nodes, or on one machine pairs of its ranks."""
    arguments = vars(survey) | {"timeout": run.job.timeout}
    samples = run.launch("rackbook.node_pairs.worker:main", arguments)
    if "node_a" not in samples:
        run.skip("a pair takes two ranks. Use two nodes or more, two GPUs, or device=cpu.")
    directions = samples.reindex(columns=["a_to_b_gb_s", "b_to_a_gb_s"])
    environment = run.environment
    on_cpu, nodes = environment["device"] == "cpu", environment["nodes"]
    verdicts = Verdicts(
        samples.assign(busbw_gb_s=directions.min(axis="columns")),
        survey.tolerance,
        source=backend(environment),
        unit="node" if nodes[1:] else "rank" if on_cpu else "GPU",
        link_gbit_s=survey.link_gbit_s or (links.rail_gbit_s(environment) if nodes[1:] else None),
    )
    if verdicts.unit != "node":
        text = (
            f"There is one machine, so these are pairs of its {'processes' if on_cpu else 'GPUs'}, "
            "and no network was measured. For nodes, add --slurm --nodes N."
        )
        verdicts.findings.append(Finding("info", "one-machine", text))
    if on_cpu:
        text = "These are CPU figures, from Gloo over TCP. They say nothing about GPUs or RDMA."
        verdicts.findings.append(Finding("info", "cpu", text))
    return verdicts
