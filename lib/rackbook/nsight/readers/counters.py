"""The counters that nsys samples on a node: GPU metrics and NIC traffic."""

import re

import pandas as pd

from rackbook.nsight.readers.database import Database
from rackbook.nsight.readers.trace import ints

GPUS, NICS = "GPU_METRICS", "NET_NIC_METRIC"

_SAMPLE_BINS = 120
_TRAFFIC = re.compile(r"\w+: Bytes (sent|received)")
_BYTES_PER_MS = 1e-6  # converts to GB/s, as in nsys's network_sum recipe


def read(db: Database) -> dict[str, pd.DataFrame]:
    tables = {"gpu_metrics": _gpus(db), "nic_metrics": _nics(db)}
    return {name: table for name, table in tables.items() if len(table)}


def _gpus(db: Database) -> pd.DataFrame:
    """Each GPU's sampled metrics, summed over equal intervals of time."""
    spans = db.rows(GPUS, "min(timestamp)", "max(timestamp)")
    first, last = next(spans, (None, None))
    if first is None:
        return pd.DataFrame()
    width, keys, parts = (last - first) // _SAMPLE_BINS + 1, ["type", "id", "stretch"], []
    wanted = ("typeId", "metricId", f"(timestamp - {first}) / {width}", "CAST(value AS INTEGER)")
    for chunk in db.chunks(GPUS, *wanted):
        values = pd.DataFrame(dict(zip([*keys, "value"], chunk, strict=True))).groupby(keys)
        parts.append(values["value"].agg(total="sum", samples="size", peak="max"))
    table = pd.concat(parts).groupby(keys).agg({"total": "sum", "samples": "sum", "peak": "max"})
    table = table.reset_index()
    known = db.rows("TARGET_INFO_GPU_METRICS", "typeId", "metricId", "metricName")
    titles = {(kind, index): name for kind, index, name in known}
    pairs = zip(table["type"], table["id"], strict=True)
    return table.assign(
        gpu=ints(table["type"]) & 0xFF,
        metric=[titles.get(pair, f"metric {pair[1]}") for pair in pairs],
        time_ns=table["stretch"] * width,
    ).drop(columns=keys)


def _nics(db: Database) -> pd.DataFrame:
    """The mean and the peak rate of each port, in each direction."""
    known = db.rows("TARGET_INFO_NETWORK_METRICS", "metricsListId", "metricsIdx", "name")
    titles = {(group, index): str(name) for group, index, name in known}
    names = dict(db.rows("TARGET_INFO_NIC_INFO", "nicId", "name"))
    nics = {key: names.get(nic) for key, nic in db.rows("NIC_ID_MAP", "globalId", "nicId")}
    keys = ("globalId", "portId", "metricsListId", "metricsIdx")
    statistics = ("total(1.0 * value * (end - start))", "max(end) - min(start)", "max(value)")
    series = db.rows(NICS, *keys, *statistics, group_by="1, 2, 3, 4")
    return pd.DataFrame(
        {
            "nic": str(nics.get(nic) or nic),
            "port": port,
            "metric": title,
            "mean_gb_s": total / span * _BYTES_PER_MS,
            "peak_gb_s": peak * _BYTES_PER_MS,
        }
        for nic, port, group, index, total, span, peak in series
        if span and _TRAFFIC.fullmatch(title := titles.get((group, index), ""))
    )
