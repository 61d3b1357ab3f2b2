"""Verdicts as tables, and as a list for Slurm."""

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.node_pairs.verdicts import Verdicts
from rackbook.prose import listing
from rackbook.record.folder import write_text
from rackbook.report.display import Listings, Note, Table
from rackbook.run import Run


def pair_table(verdicts: Verdicts) -> pd.DataFrame:
    """One row a pair, with the figures of its worst rail."""
    links = verdicts.links.assign(fine=verdicts.links["verdict"] == "ok")
    worst = links.sort_values(["fine", "share"], na_position="first", kind="stable")
    pairs = worst.drop_duplicates(["node_a", "node_b"])
    place = {node: place for place, node in enumerate(verdicts.nodes)}
    pairs = pairs.sort_values(["node_a", "node_b"], key=lambda names: names.map(place))
    columns = ["node_a", "node_b", "busbw_gb_s", "verdict", "share", "rail", "a_to_b_gb_s"]
    columns += ["b_to_a_gb_s", "latency_us", "measured_again", "error"]
    return pairs[columns].reset_index(drop=True)


def suspect_table(verdicts: Verdicts) -> Table | Note:
    """Every measurement of every bad link, under the suspect that explains it."""
    if not verdicts.suspects:
        return Note("There is no suspect.")
    names = {"node": "{}", "pair": "pair", "boundary": "boundary", "rail": "rail"}
    suspects = sorted(verdicts.suspects, key=lambda s: (s.kind == "pair", natural(s.nodes[:1])))
    keys = pd.DataFrame(
        [(names[s.kind].format(*s.nodes[:1]), *pair, s.rail) for s in suspects for pair in s.pairs],
        columns=["suspect", "node_a", "node_b", "rail"],
    )
    rows = keys.merge(verdicts.samples)
    scale, unit = verdicts.scale
    when = ("round " + rows["round"].astype("string")).mask(rows["alone"], "alone")
    norms = rows["rail"].map({rail.index: rail.norm for rail in verdicts.rails})
    shown = {
        "suspect": rows["suspect"],
        "a": rows["node_a"],
        "b": rows["node_b"],
        "rail": rows["rail"] if verdicts.rails[1:] else None,
        "measured": when,
        unit: rows["busbw_gb_s"] * scale if verdicts.logged else None,
        f"a to b, {unit}": rows["a_to_b_gb_s"] * scale,
        f"b to a, {unit}": rows["b_to_a_gb_s"] * scale,
        "of healthy": (rows["busbw_gb_s"] / norms).map("{:.0%}".format, na_action="ignore"),
        "latency, µs": rows["latency_us"],
        "error": rows["error"],
    }
    return Table(pd.DataFrame(shown).dropna(axis="columns", how="all"))


def save_exclude(verdicts: Verdicts, run: Run) -> Listings | Note:
    """Write `exclude.txt`, which `sbatch $(cat exclude.txt)` takes even when it is empty."""
    option = f"--exclude={','.join(verdicts.excluded)}\n" if verdicts.excluded else ""
    write_text(run.folder / "exclude.txt", option)
    if not option:
        return Note("No node is to be excluded, so exclude.txt is empty.")
    return Listings({f"exclude.txt: {listing(verdicts.excluded)}": option})


def metrics(verdicts: Verdicts) -> pd.DataFrame:
    """For each launch: the median and the slowest pair, the failures, and each node's median."""
    samples = verdicts.links if verdicts.logged else verdicts.samples  # not a pair's best log
    samples = samples.assign(failed=samples["error"].notna())
    links = samples.groupby(["launch", "node_a", "node_b", "rail"]).agg(
        {"busbw_gb_s": "max", "latency_us": "min", "failed": "all"}
    )
    links["busbw_gb_s"] = links["busbw_gb_s"].fillna(0)
    pairs = links.groupby(["launch", "node_a", "node_b"]).agg(
        {"busbw_gb_s": "min", "latency_us": "max", "failed": "any"}
    )
    launches = pairs.groupby("launch")
    ends = pairs.reset_index().melt(["launch", "busbw_gb_s"], ["node_a", "node_b"], None, "subject")
    figures = {
        ("median pair", "busbw_gb_s", "GB/s"): launches["busbw_gb_s"].median(),
        ("median pair", "latency_us", "µs"): launches["latency_us"].median(),
        ("slowest pair", "busbw_gb_s", "GB/s"): launches["busbw_gb_s"].min(),
        ("all pairs", "failed", "pairs"): launches["failed"].sum(),
        ("node", "busbw_gb_s", "GB/s"): ends.groupby(["launch", "subject"])["busbw_gb_s"].median(),
    }
    rows = pd.concat(
        values.reset_index(name="value").assign(case=case, metric=metric, unit=unit)
        for (case, metric, unit), values in figures.items()
    ).dropna(subset="value")
    return rows.assign(
        better=rows["unit"].map(lambda unit: "higher" if unit == "GB/s" else "lower"),
        complete=rows["launch"].map(samples.groupby("launch")["complete"].all()),
    )
