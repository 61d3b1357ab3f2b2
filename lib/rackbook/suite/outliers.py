"""Finding the slow nodes or GPUs among the results of `--each-node`."""

from collections.abc import Sequence

from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.record.result import Result
from rackbook.report import headlines
from rackbook.stats.variation import MIN_LAUNCHES, stragglers


def standing_out(results: Sequence[Result]) -> list[Finding]:
    """Name the nodes, or the GPUs on them, that are worse than their peers in one notebook."""
    rows = headlines.of_all(results)
    rows["node"] = [results[at].point["node"] for at in rows["at"]]
    is_part = (rows["subject"] != "") & (rows["subject"] != rows["node"])
    rows["peer"] = rows["node"].where(~is_part, rows["node"] + " " + rows["subject"])
    evidence: dict[str, list[str]] = {}
    for (case, metric, better), group in rows.groupby(["case", "metric", "better"], sort=False):
        launches = group.groupby("peer")["value"].agg(list).to_dict()
        for peer, ratio in stragglers(launches, better).items():
            evidence.setdefault(peer, []).append(f"{case} {metric} is {ratio:.2f}× the median")
    nodes = dict(zip(rows["peer"], rows["node"], strict=True))
    findings = [
        Finding(
            "problem",
            "node-stands-out",
            f"{peer} is worse than its peers in every launch: {listing(lines, 3)}. Before you "
            f"drain it, test it again alone with `--nodelist={nodes[peer]}`.",
            [nodes[peer]],
        )
        for peer, lines in evidence.items()
    ]
    has_enough = rows.groupby("peer")["launch"].nunique() >= MIN_LAUNCHES
    if has_enough.sum() < 3:
        text = (
            "The comparison of the nodes is inconclusive. It needs three nodes with three complete "
            "launches each."
        )
    else:
        text = f"None of the {count(len(set(nodes.values())), 'node')} is clearly slower."
    return findings or [Finding("info", "nodes-compared", text)]
