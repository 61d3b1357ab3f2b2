"""The verdict on each device, and the `metrics` table."""

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import natural
from rackbook.node_health import speed
from rackbook.node_health.observations import Observations

_TYPICAL = 0.85  # of the published value: what is expected if all peers are far below it
_KEY = ["host", "bus_id"]


def device_table(seen: Observations) -> pd.DataFrame:
    """Return one row per GPU, or per rank on CPUs.

    host, device, bus_id, model: `device` is the index on its node.
    verdict: ok, slow, faulty or inconclusive.
    gemm_tflop_s, memory_gb_s, host_to_device_gb_s, device_to_host_gb_s: the measured speeds.
    expected_gemm_tflop_s, expected_memory_gb_s: the speed of healthy peers. If that is far below
        the published value, it is 85% of the published value.
    gemm_ratio, memory_ratio: measured divided by expected, so 0.5 is half of the speed.
    late_ratio: the matrix multiplication rate at the end of the load, divided by that at its start.
    evidence: what inspection and the check of its results found.
    """
    if not isinstance(seen, Observations):
        raise UsageError("one table is not enough. Pass the result of `measure` or `read_files`.")
    devices = _identities(seen)
    speeds = seen.speeds.assign(is_below=speed.below_published(seen.speeds))
    speeds["expected"] = speeds["peers"].mask(speeds["is_below"], _TYPICAL * speeds["published"])
    for metric, column in speed.METRICS.items():
        own = speeds[speeds["metric"] == metric].set_index("rank")
        devices[column] = devices["rank"].map(own["value"]).astype(float)
        if metric in ("gemm", "memory"):
            devices[f"expected_{column}"] = devices["rank"].map(own["expected"]).astype(float)
            devices[f"{metric}_ratio"] = devices[column] / devices[f"expected_{column}"]
    devices["late_ratio"] = devices["rank"].map(_late_ratio(seen.rounds)).astype(float)

    evidence = device_evidence(seen, devices)
    devices["verdict"] = _verdicts(seen, devices, speeds, evidence)
    notable = evidence[evidence["level"] != "info"]
    devices["evidence"] = notable.groupby("row")["text"].agg("; ".join)
    return devices.fillna({"evidence": ""}).astype({"device": "Int64", "rank": "Int64"})


def _identities(seen: Observations) -> pd.DataFrame:
    """The tested devices, or else those in the reports, and any other that has a fault."""
    known = seen.tested if len(seen.tested) else seen.gpus.drop_duplicates(_KEY)
    of_gpus = seen.evidence[seen.evidence["bus_id"] != ""]
    faulty = of_gpus.loc[of_gpus["level"] == "problem", _KEY].drop_duplicates()
    columns = ["host", "device", "bus_id", "model", "rank"]
    devices = known.reindex(columns=columns).astype(dict.fromkeys(_KEY, str))
    devices = devices.merge(faulty.astype(str), how="outer").astype({"model": object})
    devices["order"] = ["".join(natural(host)) for host in devices["host"]]
    devices = devices.sort_values(["order", "device"], ignore_index=True)
    return devices[columns].fillna({"model": ""})


def _late_ratio(rounds: pd.DataFrame) -> pd.Series:
    first_pass = rounds[~rounds["retest"]]
    position = first_pass["round"] / first_pass["round"].max()
    early, late = (
        first_pass[part].groupby("rank")["gemm_tflop_s"].mean()
        for part in (position < 0.25, position > 0.75)
    )
    return late / early


def device_evidence(seen: Observations, devices: pd.DataFrame) -> pd.DataFrame:
    """The evidence from inspection and from computing, with the `row` of its device."""
    rows = devices[[*_KEY, "rank"]].rename_axis("row").reset_index()
    inspected = rows.merge(seen.evidence.astype(dict.fromkeys(_KEY, str)))
    computed = rows.dropna(subset="rank").astype({"rank": int}).merge(_computing_faults(seen))
    return pd.concat([inspected, computed.assign(check="computation")], ignore_index=True)


def _computing_faults(seen: Observations) -> pd.DataFrame:
    """Devices that failed, or whose results differ between calls or from those of their peers."""
    failed = seen.tested[["rank", "error"]].dropna()
    faults = [
        (rank, "problem", f"it could not finish the test ({error})")
        for rank, error in failed.to_numpy()
        if len(failed) < len(seen.tested)  # an error on every device points to the software
    ]
    results = seen.rounds.drop_duplicates(["rank", "retest", "launch"], keep="last")
    for rank in results.loc[results["wrong"] > 0, "rank"]:
        faults.append((rank, "problem", "it gave different results for the same input"))
    for _, peers in results.groupby(["model", "build"]):
        votes = peers["digest"].value_counts()
        if len(votes) > 1 and votes.iloc[0] == votes.iloc[1]:
            text = "identical devices gave different results, and none has the majority"
            faults += [(rank, "undecided", text) for rank in peers["rank"]]
        else:
            odd = peers.loc[peers["digest"] != votes.index[0], "rank"]
            faults += [(rank, "problem", "its result differs from its peers'") for rank in odd]
    table = pd.DataFrame(faults, columns=["rank", "level", "text"])
    return table.drop_duplicates().astype({"rank": int})


def _verdicts(
    seen: Observations, devices: pd.DataFrame, speeds: pd.DataFrame, evidence: pd.DataFrame
) -> pd.Series:
    def ranks(selected: pd.Series) -> pd.Series:
        return devices["rank"].isin(speeds.loc[selected, "rank"])

    def rows(selected: pd.Series) -> pd.Series:
        return devices.index.to_series().isin(evidence.loc[selected, "row"])

    is_retested = speeds["retest"].notna()
    is_below = speeds["is_below"] & (speeds["metric"] != "host_to_device")
    is_slow = ranks((speeds["state"] == "slow") | (is_below & is_retested))
    is_problem = evidence["level"] == "problem"
    # A low power limit is a setting. If it makes the GPU slow, it is the cause and not the fault.
    is_setting = evidence["check"] == "power limit"
    is_faulty = rows(is_problem & ~is_setting) | (rows(is_problem) & ~is_slow)

    finished = seen.rounds.loc[seen.rounds["complete"], "rank"]
    finished = finished[~finished.isin(seen.tested.dropna(subset="error")["rank"])]
    has_reference = speeds.duplicated(["model", "metric"], keep=False) | speeds["published"].notna()
    # A retest is shorter than a long burn-in, so it may not heat the device enough.
    fades = devices["late_ratio"] < 0.9 * devices["late_ratio"].median()
    is_unclear = (
        ranks(speeds["state"].isin(["unconfirmed", "inconclusive"]) | is_below)
        | (ranks(speeds["state"] == "recovered") & fades & (devices["bus_id"] != ""))
        | rows(evidence["level"] == "undecided")
        | (devices["rank"].notna() & ~(devices["rank"].isin(finished) & ranks(has_reference)))
    )
    verdicts = np.select([is_faulty, is_slow, is_unclear], ["faulty", "slow", "inconclusive"], "ok")
    return pd.Series(verdicts, devices.index)


def metrics(seen: Observations, devices: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the `metrics` table, which `rackbook compare` and `--expect` read.

    Per launch, it has each speed of the `median device`, the `slowest device` and each `node` (its
    slowest device), and the number of `all devices` that are `slow` or `faulty`.
    The arguments are those of `explain`.
    """
    devices = device_table(seen) if devices is None else devices
    rounds = speed.sustained(seen.rounds[~seen.rounds["retest"]])
    columns = list(speed.METRICS.values())
    per_device = rounds.groupby(["launch", "complete", "host", "rank"])[columns].mean()
    per_launch = per_device.groupby(["launch", "complete"])
    per_node = per_device.groupby(["launch", "complete", "host"]).min()
    storage = seen.storage.assign(complete=True).set_index(["launch", "complete", "host"])
    cases = {
        "median device": per_launch.median(),
        "slowest device": per_launch.min(),
        "node": per_node,
        "storage": storage[["write_gb_s", "read_gb_s"]],
    }
    parts = [
        table.melt(var_name="metric", ignore_index=False).dropna().reset_index().assign(case=case)
        for case, table in cases.items()
    ]
    rates = pd.concat(parts).rename(columns={"host": "subject"}).assign(better="higher")
    rates["unit"] = np.where(rates["metric"] == "gemm_tflop_s", "TFLOP/s", "GB/s")
    counts = devices["verdict"].value_counts().reindex(["slow", "faulty"], fill_value=0)
    totals = pd.DataFrame({"metric": counts.index, "value": counts.to_numpy()}).assign(
        case="all devices", unit="", better="lower", launch=0, complete=rounds["complete"].all()
    )
    table = pd.concat([rates, totals], ignore_index=True)
    return table.astype({"launch": int, "complete": bool, "value": float})
