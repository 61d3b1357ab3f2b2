"""Everything that was measured or read, as tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.node_health import nvidia_smi, rules, speed
from rackbook.node_health.inspection import PORT_COUNTERS, Snapshot
from rackbook.record.findings import Finding

_WHERE = ["host", "stage"]
_IDENTITY = ["host", "device", "bus_id", "model", "build"]
_ROUND = ["retest", "launch", "round", "elapsed_s", "round_s", "wrong", "digest", "complete"]


class Observations:
    """What `measure` and `read_files` return. The attributes are DataFrames, unless noted.

    rounds: one row per device and round of the load, with `gemm_tflop_s` and `memory_gb_s`.
    speeds: one row per device (`rank`) and `metric`, with its `ratio` to its peers.
    tested: one row per device that was to be measured, with its `error` if it failed.
    gpus, ports: one row per GPU or RDMA port and `stage` (before, load, after or file).
    xids: one row per device and kind of error in the kernel log.
    storage: one row per node and launch, with `write_gb_s` and `read_gb_s`.
    evidence: one row per rule that a GPU or port breaks, with its `level` and `text`.
    not_checked: one row per `host` and `check` that was not possible, with the `reason`.
    findings: a list of findings about the nodes as a whole, and about the input.
    """

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        samples: pd.DataFrame | None = None,
        tolerance: float = speed.GPU_TOLERANCE,
    ) -> None:
        self.findings: list[Finding] = []
        self.gpus = _table(snapshots, "gpus", nvidia_smi.TEXT_FIELDS, nvidia_smi.NUMBER_FIELDS)
        self.ports = _table(snapshots, "ports", ["name", "kind", "up"], ["gbit_s", *PORT_COUNTERS])
        self.xids = _table(snapshots, "xids", ["bus_id", "xid"], ["count", "age_s"])
        self.xids = self.xids.drop_duplicates(["host", "bus_id", "xid"], keep="last")
        self._split(pd.DataFrame() if samples is None else samples)
        self.hosts = sorted({*self.tested["host"], *(it.host for it in snapshots)}, key=natural)
        self.speeds = speed.compare(self.rounds, tolerance)
        self.evidence = rules.evidence(self.gpus, self.xids, self.ports)
        unread = [(it.host, *entry) for it in snapshots for entry in it.unread.items()]
        rows = [*unread, *rules.unreported(self.gpus, self.ports), *self._unmeasured()]
        self.not_checked = pd.DataFrame(rows, columns=["host", "check", "reason"], dtype=str)
        self.not_checked = self.not_checked.drop_duplicates(ignore_index=True)

    def _split(self, samples: pd.DataFrame) -> None:
        """A rank records rows of several kinds, and describes its device only once."""

        def rows(kind: str, columns: list[str]) -> pd.DataFrame:
            wanted = samples.reindex(columns=["kind", *columns])
            return wanted.loc[wanted["kind"] == kind, columns]

        tested = rows("device", ["rank", "uuid", *_IDENTITY]).drop_duplicates("rank")
        bus_ids = dict(self.gpus[["uuid", "bus_id"]].dropna().to_numpy())
        by_uuid = tested["uuid"].dropna().map(bus_ids)
        tested["bus_id"] = tested["bus_id"].astype(object).fillna(by_uuid).fillna("")
        errors = rows("error", ["rank", "error"]).drop_duplicates("rank")
        self.tested = tested.merge(errors, how="left").drop(columns="uuid")
        rounds = rows("round", ["rank", *_ROUND, *speed.METRICS.values()])
        self.rounds = self.tested[["rank", *_IDENTITY]].merge(rounds)
        self.rounds = self.rounds.astype({"retest": bool, "complete": bool})
        speeds = ["write_gb_s", "read_gb_s"]
        self.storage = rows("storage", ["host", "launch", *speeds, "error", "skipped"])

    def _unmeasured(self) -> Iterator[tuple[str, str, str]]:
        measured = set(self.rounds["host"])
        reason = "the test ended early" if len(self.tested) else "files cannot show it"
        for host in self.hosts:
            if host not in measured:
                yield host, "behaviour under load", reason
            elif self.storage.empty:
                yield host, "storage", "no folder was given in `storage`"
        for host, reason in self.storage[["host", "skipped"]].dropna().to_numpy():
            yield host, "storage", reason
        for model, peers in self.rounds.drop_duplicates("rank").groupby("model"):
            for host in peers["host"].unique():
                if "gemm" not in speed.published(str(model)):
                    reason = "rackbook has no published value for this hardware"
                    yield host, "speed compared with a published value", reason
                if len(peers) == 1:
                    yield host, "comparison with peers", "no other device is of this model"


def _table(
    snapshots: Sequence[Snapshot], part: str, texts: list[str], numbers: list[str]
) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {"host": it.host, "stage": it.stage, **row} for it in snapshots for row in getattr(it, part)
    ]
    table = pd.DataFrame(rows, columns=[*_WHERE, *texts, *numbers])
    return table.astype(dict.fromkeys(numbers, float))
