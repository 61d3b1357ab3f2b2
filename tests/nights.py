"""Simulated nightly runs, as folders and as tables."""

from datetime import datetime, timedelta, timezone
from pathlib import Path

import pandas as pd

from rackbook.record import tables
from rackbook.record.folder import Folder
from rackbook.record.result import Result
from rackbook.record.secrets import Secrets

FIRST = datetime(2026, 3, 1, 2, tzinfo=timezone.utc)


def date_of(night):
    return FIRST + timedelta(days=night)


def node(host, driver="570.86"):
    about = {"cpu": "X", "cores": 8, "gpus": [], "nvlink_gbit_s": [], "links": []}
    return about | {"host": host, "versions": {"driver": driver}}


def write_night(
    folder, night, rates, *, notebook="own", status="passed", point=(), parameters=(), **environment
):
    """Write one result. `rates` maps each case to its bandwidth, or is a table of metrics."""
    result = Result(Folder(Path(folder)), notebook, status, started=date_of(night).isoformat())
    result.point, result.parameters, result.environment = dict(point), dict(parameters), environment
    result.save()
    if isinstance(rates, dict):
        rates = pd.DataFrame({"case": list(rates), "value": list(rates.values())})
    fixed = {"metric": "busbw_gb_s", "unit": "GB/s", "better": "higher"}
    metrics = rates.assign(**{name: text for name, text in fixed.items() if name not in rates})
    tables.save(result.folder, "metrics", metrics, Secrets({}))
    return result
