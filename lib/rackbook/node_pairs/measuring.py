"""Run a survey on the run's ranks."""

from rackbook.launch import links
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.spec import Survey
from rackbook.record.findings import Finding
from rackbook.record.shared_findings import measured_on_cpu
from rackbook.report.environment import backend
from rackbook.run import Run


def measure(survey: Survey, run: Run) -> Verdicts:
    """Measure pairs of the run's nodes. On one machine, measure pairs of its GPUs or processes.

    Pass the result to `pair_table`, `link_table`, `explain` or `plot_map`. Its attributes:
    samples: a DataFrame with one row per measurement. `link_table` describes the columns.
    per_rail: a DataFrame with one row per pair and rail, and its `verdict`.
    healthy_gb_s, threshold: a link is slow below the fraction `threshold` of `healthy_gb_s`.
    excluded: the names of the nodes to exclude from jobs.
    source: the hardware, for the title of a plot.
    """
    arguments = vars(survey) | {"timeout": run.job.timeout}
    samples = run.launch("rackbook.node_pairs.worker:main", arguments)
    if "node_a" not in samples:
        run.skip("a pair needs two ranks. Use at least two nodes or two GPUs, or `-p device=cpu`.")
    environment = run.environment
    on_cpu, has_network = environment["device"] == "cpu", len(environment["nodes"]) > 1
    link_gbit_s = survey.link_gbit_s or (links.rail_gbit_s(environment) if has_network else None)
    verdicts = Verdicts(samples, survey.tolerance, backend(environment), link_gbit_s)
    if not has_network:
        text = (
            f"These are pairs of {'processes' if on_cpu else 'GPUs'} on one machine, so no network "
            "was measured. To measure nodes, use `rackbook run node_pairs --slurm --nodes N`."
        )
        verdicts.findings.append(Finding("info", "one-machine", text))
    if on_cpu:
        verdicts.findings.append(measured_on_cpu("They use Gloo over TCP, not NCCL or RDMA."))
    return verdicts
