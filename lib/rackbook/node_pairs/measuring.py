"""Run a survey on the run's ranks."""

from rackbook.launch import links
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import shared_domain
from rackbook.node_pairs.nvlink import infer_domains, outside_domains
from rackbook.node_pairs.spec import Survey
from rackbook.prose import count
from rackbook.record.findings import Finding
from rackbook.record.shared_findings import measured_on_cpu
from rackbook.report.environment import backend
from rackbook.run import Run

# Otherwise NCCL connects the nodes of a GB200 NVL72 rack with NVLink, and the network stays idle.
_NETWORK_ONLY = {"NCCL_MNNVL_ENABLE": "0"}


def measure(survey: Survey, run: Run) -> Verdicts:
    """Measure pairs of the run's nodes. On one machine, measure pairs of its GPUs or processes.

    Pass the result to `pair_table`, `link_table`, `explain` or `plot_map`. Its attributes:
    samples: a DataFrame with one row per measurement. `link_table` describes the columns.
    per_rail: a DataFrame with one row per pair and rail, and its `verdict`.
    healthy_gb_s, threshold: a link is slow below the fraction `threshold` of `healthy_gb_s`.
    excluded: the names of the nodes to exclude from jobs.
    source: the hardware, for the title of a plot.
    """
    with run.measuring():
        variables = run.cluster().variables(_NETWORK_ONLY)
    run.raise_if_failed()
    probed = _probed_domains(run)
    uses_nvlink = str(variables["NCCL_MNNVL_ENABLE"]) != "0"
    domains = probed if uses_nvlink else {}
    arguments = vars(survey) | {"timeout": run.job.timeout, "domains": domains}
    samples = run.launch("rackbook.node_pairs.worker:main", arguments, env=_NETWORK_ONLY)
    if "node_a" not in samples:
        run.skip("a pair needs two ranks. Use at least two nodes or two GPUs, or `-p device=cpu`.")
    environment = run.environment
    on_cpu, has_network = environment["device"] == "cpu", len(environment["nodes"]) > 1
    link_gbit_s = survey.link_gbit_s or (links.rail_gbit_s(environment) if has_network else None)
    inferred = {}
    if uses_nvlink and has_network and not probed:  # a container may have no nvidia-smi
        rates = Verdicts(samples).samples.groupby(["node_a", "node_b"])["busbw_gb_s"].max()
        inferred = infer_domains(rates.dropna().to_dict(), run.hardware)
    pairs = zip(samples["node_a"], samples["node_b"], strict=True)
    samples = samples.assign(nvlink_domain=[shared_domain(it, domains or inferred) for it in pairs])
    verdicts = Verdicts(samples, survey.tolerance, backend(environment), link_gbit_s)
    verdicts.findings += outside_domains(verdicts.nodes, inferred)
    if probed and not uses_nvlink:
        text = (
            f"These nodes form {count(len(set(probed.values())), 'NVLink domain')}. NVLink between "
            "nodes was turned off to measure the network. To test it, use `-p NCCL_MNNVL_ENABLE=1`."
        )
        verdicts.findings.append(Finding("info", "nvlink-domains", text))
    if not has_network:
        text = (
            f"These are pairs of {'processes' if on_cpu else 'GPUs'} on one machine, so no network "
            "was measured. To measure nodes, use `rackbook run node_pairs --slurm --nodes N`."
        )
        verdicts.findings.append(Finding("info", "one-machine", text))
    if on_cpu:
        verdicts.findings.append(measured_on_cpu("They use Gloo over TCP, not NCCL or RDMA."))
    return verdicts


def _probed_domains(run: Run) -> dict[str, str]:
    """Map each node that shares an NVLink domain with others to the first node of that domain."""
    members: dict[str, list[str]] = {}
    for node in run.environment["nodes"]:
        if domain := node.get("nvlink_domain"):
            members.setdefault(domain, []).append(node["host"])
    return {host: hosts[0] for hosts in members.values() if hosts[1:] for host in hosts}
