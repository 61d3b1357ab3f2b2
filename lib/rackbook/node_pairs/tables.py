"""The tables of a survey, and the list of nodes to exclude."""

import pandas as pd

from rackbook.node_pairs.analysis import LINK, Verdicts
from rackbook.node_pairs.readers import as_verdicts
from rackbook.prose import listing
from rackbook.record.exclusion import write_exclude
from rackbook.report.display import Listings, Note
from rackbook.run import Run

_PAIR_COLUMNS = ["node_a", "node_b", "busbw_gb_s", "verdict", "share", "rail", "a_to_b_gb_s"]
_PAIR_COLUMNS += ["b_to_a_gb_s", "latency_us", "measured_again", "error"]


def pair_table(verdicts: Verdicts | pd.DataFrame) -> pd.DataFrame:
    """Return one row per pair of nodes, with the results of its worst rail.

    Columns: `node_a`, `node_b`, `busbw_gb_s` (the slower direction), `verdict` (ok, slow or
    failed), `share` (of the healthy bandwidth), `rail`, `a_to_b_gb_s`, `b_to_a_gb_s`, `latency_us`,
    `measured_again` (whether it was retested), `error`, `source` (the hardware), `nvlink` (whether
    both nodes are in one NVLink domain), and for logs `largest_gb_s` (at the largest size).
    """
    if isinstance(verdicts, pd.DataFrame) and set(_PAIR_COLUMNS) <= set(verdicts):
        return verdicts.assign(source=verdicts.get("source", Verdicts.source))
    verdicts = as_verdicts(verdicts)
    links = verdicts.per_rail.assign(is_ok=verdicts.per_rail["verdict"] == "ok")
    worst = links.sort_values(["is_ok", "share"], na_position="first", kind="stable")
    pairs = worst.drop_duplicates(["node_a", "node_b"])
    position = {node: position for position, node in enumerate(verdicts.nodes)}
    pairs = pairs.sort_values(["node_a", "node_b"], key=lambda names: names.map(position))
    return pairs[[*_PAIR_COLUMNS, "source", "nvlink", "largest_gb_s"]].reset_index(drop=True)


def link_table(verdicts: Verdicts | pd.DataFrame) -> pd.DataFrame:
    """Return one row per measurement of one rail. `explain` and `plot_map` accept this table.

    The main columns: `launch`, `round`, `alone` (a retest), `node_a`, `node_b`, `rail`,
    `busbw_gb_s` (the slower direction), `a_to_b_gb_s`, `b_to_a_gb_s`, `latency_us`, `error`,
    `share` (of the healthy bandwidth) and `suspect`. For a slow or failed link, `suspect` is the
    likely cause: the name of a node, or boundary, rail or pair. For other links it is empty.
    """
    verdicts = as_verdicts(verdicts)
    causes: dict[tuple[str, str, int], list[str]] = {}
    for suspect in verdicts.suspects:
        name = suspect.nodes[0] if suspect.kind == "node" else suspect.kind
        for pair in suspect.pairs:
            causes.setdefault((*pair, suspect.rail), []).append(name)
    rows = verdicts.samples
    names = [listing(causes.get(link, ())) or None for link in rows[LINK].itertuples(index=False)]
    return rows.assign(share=verdicts.share_of_healthy(rows), suspect=pd.array(names, "string"))


def save_exclude(verdicts: Verdicts | pd.DataFrame, run: Run) -> Listings | Note:
    """Write the faulty nodes to `exclude.txt` in the run's folder, and show the file.

    It contains `--exclude=node3,node9`, or is empty, so `sbatch $(cat exclude.txt)` always works.
    """
    option = write_exclude(run.folder, as_verdicts(verdicts).excluded, run.job.launcher)
    return Listings({"exclude.txt": option}) if option else Note("`exclude.txt` is empty.")


def metrics(verdicts: Verdicts | pd.DataFrame) -> pd.DataFrame:
    """Return the `metrics` table, which `rackbook compare` and `--expect` read.

    Per launch, it has the bandwidth of the median pair, the slowest pair and each node (the median
    of its pairs), the median latency, and the number of failed pairs. Pairs inside an NVLink domain
    have their own cases, such as `NVLink median pair`.
    """
    verdicts = as_verdicts(verdicts)
    # If a pair has several logs, use the one that decides its verdict, not the best one.
    samples = verdicts.per_rail if verdicts.is_imported else verdicts.samples
    samples = samples.assign(failed=samples["error"].notna())
    rows = pd.concat(
        _metrics_of(own, prefix="NVLink " * nvlink) for nvlink, own in samples.groupby("nvlink")
    )
    return rows.assign(
        better=rows["unit"].map(lambda unit: "higher" if unit == "GB/s" else "lower"),
        complete=rows["launch"].map(samples.groupby("launch")["complete"].all()),
    )


def _metrics_of(samples: pd.DataFrame, prefix: str) -> pd.DataFrame:
    links = samples.groupby(["launch", "node_a", "node_b", "rail"]).agg(
        {"busbw_gb_s": "max", "latency_us": "min", "failed": "all"}
    )
    links["busbw_gb_s"] = links["busbw_gb_s"].fillna(0)
    pairs = links.groupby(["launch", "node_a", "node_b"]).agg(
        {"busbw_gb_s": "min", "latency_us": "max", "failed": "any"}
    )
    launches = pairs.groupby("launch")
    ends = pairs.reset_index().melt(["launch", "busbw_gb_s"], ["node_a", "node_b"], None, "subject")
    results = {
        ("median pair", "busbw_gb_s", "GB/s"): launches["busbw_gb_s"].median(),
        ("median pair", "latency_us", "µs"): launches["latency_us"].median(),
        ("slowest pair", "busbw_gb_s", "GB/s"): launches["busbw_gb_s"].min(),
        ("all pairs", "failed", "pairs"): launches["failed"].sum(),
        ("node", "busbw_gb_s", "GB/s"): ends.groupby(["launch", "subject"])["busbw_gb_s"].median(),
    }
    return pd.concat(
        values.reset_index(name="value").assign(case=prefix + case, metric=metric, unit=unit)
        for (case, metric, unit), values in results.items()
    ).dropna(subset="value")
