"""What the reader is told: the answer, the findings, and the nodes to exclude."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_gb_s, format_number
from rackbook.node_health import rules, speed
from rackbook.node_health.analysis import device_evidence, device_table
from rackbook.node_health.observations import Observations
from rackbook.prose import count, listing
from rackbook.record.exclusion import write_exclude
from rackbook.record.findings import Finding, Level, at_most
from rackbook.report.display import Listings, Note
from rackbook.run import Run

_QUANTITIES = {
    "gemm": ("matrix multiplication", "TFLOP/s"),
    "memory": ("memory bandwidth", "GB/s"),
    "host_to_device": ("copies from the host", "GB/s"),
    "device_to_host": ("copies to the host", "GB/s"),
}
_NOT_ACCUSED: dict[str, tuple[Level, str]] = {
    "recovered": ("info", "A retest did not confirm the low speed of {}."),
    "borderline": (
        "warning",
        "Slower than `tolerance` allows, but within the variation of so many devices: {}. "
        "Compare them with an earlier run.",
    ),
}
_NODE_FAULTS = {"slow-device", "gpu-fault", "port-fault", "nvlink-down"}
_FAULTS_OF_A_MINORITY = {"gpu-missing", "node-differs"}


def explain(seen: Observations, devices: pd.DataFrame | None = None) -> list[Finding]:
    """Return the findings. The subjects of a finding are its nodes, then its bus ids or ports.

    seen: the result of `measure` or `read_files`.
    devices: the result of `device_table`. Default: it is computed from `seen`.
    """
    devices = device_table(seen) if devices is None else devices
    evidence = device_evidence(seen, devices)
    return at_most(
        [
            *_faults(devices, evidence),
            *_slow_devices(seen, devices, evidence),
            *_all_slow(seen, devices),
            *_warnings(seen, devices, evidence),
            *_ports(seen.evidence),
            *_storage(seen.storage),
            *_doubts(seen, devices),
            *seen.findings,
        ]
    )


def _names(devices: pd.DataFrame, most: int = 4) -> str:
    """Name devices as in `node3 GPU 5 (00000000:9B:00.0)`, or `node3 CPU rank 0`."""

    def name(it: Any) -> str:
        if pd.isna(it.device):
            return f"{it.host} device {it.bus_id}"
        kind = "CPU rank" if "(CPU" in it.model else "GPU"
        return f"{it.host} {kind} {it.device}" + (f" ({it.bus_id})" if it.bus_id else "")

    return listing(map(name, devices.itertuples()), most)


def _subjects(devices: pd.DataFrame) -> list[str]:
    return list(filter(None, dict.fromkeys([*devices["host"], *devices["bus_id"]])))


def _remedies(checks: Iterable[str]) -> str:
    return " ".join(rules.REMEDIES[check] for check in dict.fromkeys(checks))


def _faults(devices: pd.DataFrame, evidence: pd.DataFrame) -> Iterator[Finding]:
    """GPUs of one node with the same faults share a finding."""
    faulty = devices[devices["verdict"] == "faulty"]
    problems = evidence[evidence["level"] == "problem"].groupby("row")
    faulty = faulty.assign(text=problems["text"].agg("; ".join))
    for (_, text), alike in faulty.dropna(subset="text").groupby(["host", "text"], sort=False):
        remedy = _remedies(problems.get_group(alike.index[0])["check"])
        each = " On each," if len(alike) > 1 else ""
        text = f"Fault on {_names(alike)}{'.' if each else ':'}{each} {text}. {remedy}"
        yield Finding("problem", "gpu-fault", text, _subjects(alike))


def _slow_devices(
    seen: Observations, devices: pd.DataFrame, evidence: pd.DataFrame
) -> Iterator[Finding]:
    slow = seen.speeds[seen.speeds["state"] == "slow"].sort_values("ratio", kind="stable")
    for worst in slow.drop_duplicates("rank").to_dict("records"):
        device = devices[devices["rank"] == worst["rank"]]
        quantity, unit = _QUANTITIES[worst["metric"]]
        text = (
            f"{_names(device)} is {1 - worst['ratio']:.0%} slower than its peers in {quantity}: "
            f"{format_number(worst['value'])} {unit}, compared with "
            f"{format_number(worst['peers'])}. A retest confirmed this."
        )
        on_cpu, is_copy = "(CPU" in worst["model"], "host" in worst["metric"]
        fading = 1 - device["late_ratio"].iloc[0] / devices["late_ratio"].median()
        if not on_cpu and not is_copy and fading > worst["limit"] / 2:
            text += (
                f" Its speed fell {fading:.0%} more than theirs under load, which suggests heat."
            )
        checks = rules.CAUSES_OF_SLOW_COPIES if is_copy else rules.CAUSES_OF_SLOWNESS
        causes = evidence[(evidence["row"] == device.index[0]) & evidence["check"].isin(checks)]
        if len(causes):
            text += f" Likely cause: {'; '.join(causes['text'])}. {_remedies(causes['check'][:1])}"
        else:
            text += " The cause is unknown. Look for other processes, and check the cooling."
        # CPU processes of one machine say nothing about which hardware is at fault.
        level: Level = "warning" if on_cpu and len(seen.hosts) == 1 else "problem"
        yield Finding(level, "slow-device", text, _subjects(device))


def _all_slow(seen: Observations, devices: pd.DataFrame) -> Iterator[Finding]:
    below = seen.speeds[speed.below_published(seen.speeds) & seen.speeds["retest"].notna()]
    for row in below.drop_duplicates(["model", "metric"]).to_dict("records"):
        quantity, unit = _QUANTITIES[row["metric"]]
        # Many hosts have an older PCIe generation than their GPUs.
        is_copy = "host" in row["metric"]
        text = (
            f"Every {row['model']} is slow in {quantity}: {format_number(row['peers'])} {unit}, or "
            f"{row['peers'] / row['published']:.0%} of the published "
            f"{format_number(row['published'])}. Check the "
        ) + ("hosts' PCIe generation." if is_copy else "power limits, clocks and cooling.")
        hosts = devices.loc[devices["model"] == row["model"], "host"].unique()
        yield Finding("warning" if is_copy else "problem", "all-slow", text, list(hosts))


def _warnings(
    seen: Observations, devices: pd.DataFrame, evidence: pd.DataFrame
) -> Iterator[Finding]:
    """Devices with the same warning share a finding, on whichever nodes they are."""
    warnings = seen.evidence[(seen.evidence["level"] == "warning") & (seen.evidence["port"] == "")]
    warnings = warnings.astype(str).merge(devices, how="left", on=["host", "bus_id"])
    for (check, text), alike in warnings.groupby(["check", "text"], sort=False):
        text = f"{_names(alike)}: {text}. {_remedies([str(check)])}"
        yield Finding("warning", "gpu-warning", text, _subjects(alike))
    if len(undecided := devices.loc[evidence.loc[evidence["level"] == "undecided", "row"]]):
        text = (
            f"{_names(undecided)} gave different results for the same input, so at least one is "
            "faulty. Test them together with more devices to find out which."
        )
        yield Finding("problem", "results-differ", text, _subjects(undecided))


def _ports(evidence: pd.DataFrame) -> Iterator[Finding]:
    for row in evidence[evidence["port"] != ""].to_dict("records"):
        text = f"{row['host']} port {row['port']}: {row['text']}. {_remedies([row['check']])}"
        code = "port-fault" if row["level"] == "problem" else "port-warning"
        yield Finding(row["level"], code, text, [row["host"], row["port"]])


def _storage(storage: pd.DataFrame) -> Iterator[Finding]:
    for error, failed in storage.groupby("error"):
        hosts = list(failed["host"].unique())
        text = f"The storage test failed on {listing(hosts)}: {error}. Check the folder's mount."
        yield Finding("problem", "storage-failed", text, hosts)
    for action in ("write", "read"):
        speeds = storage.groupby("host")[f"{action}_gb_s"].max().dropna()
        usual = speeds.quantile(interpolation="higher")
        if len(slow := speeds[speeds < usual / 2]):
            text = (
                f"Storage is slow on {listing(slow.index)}: the {action} speed is as low as "
                f"{format_gb_s(slow.min())}, and the median is {format_number(usual)}. "
                "Nodes compete for a shared file system, so test these nodes alone."
            )
            yield Finding("warning", "slow-storage", text, list(slow.index))


def _doubts(seen: Observations, devices: pd.DataFrame) -> Iterator[Finding]:
    if len(unclear := devices[devices["verdict"] == "inconclusive"]):
        text = (
            f"There is no verdict on {_names(unclear)}. The results are noisy, incomplete, or have "
            "nothing to be compared with. Run again with more devices or a longer `burn_in`."
        )
        yield Finding("warning", "inconclusive", text, _subjects(unclear))
    for state, (level, text) in _NOT_ACCUSED.items():
        ranks = seen.speeds.loc[seen.speeds["state"] == state, "rank"]
        if len(named := devices[devices["rank"].isin(ranks) & (devices["verdict"] == "ok")]):
            yield Finding(level, f"device-{state}", text.format(_names(named)), _subjects(named))
    if len(seen.not_checked):
        checks = listing(seen.not_checked["check"].unique(), 12)
        text = f"Not checked on some or all nodes: {checks}. The table `not_checked` says why."
        yield Finding("info", "not-checked", text)


def nodes_to_exclude(findings: Iterable[Finding], hosts: Sequence[str]) -> list[str]:
    """The nodes with a fault of their own, including those that the probe found."""
    named = set()
    for finding in findings:
        own = set(hosts).intersection(finding.subjects)
        is_minority = finding.code in _FAULTS_OF_A_MINORITY and len(own) < len(hosts)
        if finding.level == "problem" and (finding.code in _NODE_FAULTS or is_minority):
            named |= own
    return [host for host in hosts if host in named]


def answer(seen: Observations, devices: pd.DataFrame | None = None) -> str:
    """Say in one sentence whether every device is healthy, and which nodes need attention.

    The arguments are those of `explain`.
    """
    devices = device_table(seen) if devices is None else devices
    problems = [finding for finding in explain(seen, devices) if finding.level == "problem"]
    on_cpu = any("(CPU" in model for model in devices["model"])
    tested = count(len(devices), "CPU rank" if on_cpu else "GPU")
    nodes = count(len(seen.hosts), "node")
    verdicts = devices["verdict"].value_counts()
    if problems:
        named = {subject for finding in problems for subject in finding.subjects}
        hosts = [host for host in seen.hosts if host in named]
        bad = [f"{verdicts[name]:,} {name}" for name in ("faulty", "slow") if name in verdicts]
        detail = f" ({listing(bad)} of {tested})" if bad else ""
        who = listing(hosts, 4) or "the run"
        return f"No: {who} {'need' if hosts[1:] else 'needs'} attention{detail}."
    if unclear := len(devices) - verdicts.get("ok", 0):
        return f"Inconclusive: {unclear:,} of {tested} could not be confirmed as healthy."
    if seen.speeds.empty:
        scope = f"{tested} on {nodes}" if len(devices) else nodes
        return f"The files show no fault ({scope}), but speed was not measured."
    limit = seen.speeds.query("metric == 'gemm'")["limit"].max()
    return (
        f"Yes, as far as checked: {tested} on {nodes} computed correctly, and no device is "
        f"consistently more than {limit:.0%} slower than its peers."
    )


def save_exclude(seen: Observations, devices: pd.DataFrame, run: Run) -> Listings | Note:
    """Write the faulty nodes to `exclude.txt` in the run's folder, and show the file.

    It contains `--exclude=node3,node9`, or is empty, so `sbatch $(cat exclude.txt)` always works.
    """
    option = write_exclude(
        run.folder, nodes_to_exclude(explain(seen, devices), seen.hosts), run.job.launcher
    )
    return Listings({"exclude.txt": option}) if option else Note("`exclude.txt` is empty.")
