"""The measurements of a survey, and the verdicts that follow from them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.node_pairs.diagnosis import Rail, Sample, Suspect, rails_of
from rackbook.node_pairs.spec import Survey
from rackbook.record.exclusion import is_safe_name
from rackbook.record.findings import Finding
from rackbook.record.tables import typed

LINK = ["node_a", "node_b", "rail"]  # the columns that identify a link
# Stored as columns of the samples, so that a saved table gives the same verdicts when it is loaded.
SETTINGS = ["tolerance", "source", "link_gbit_s", "peak_gb_s"]
COLUMNS = {
    "launch": "int64",
    "trial": "int64",  # the launch, or for logs the number of the run
    "round": "Int64",  # empty for logs
    "alone": "bool",
    "node_a": "string",
    "node_b": "string",
    "rail": "int64",
    "busbw_gb_s": "float64",  # of the slower direction
    "a_to_b_gb_s": "float64",
    "b_to_a_gb_s": "float64",
    "latency_us": "float64",
    "spread": "float64",
    "error": "string",
    "corrupt": "bool",  # wrong data arrived
    "complete": "bool",  # its launch finished
}


@dataclass
class Verdicts:
    """The measurements of a survey, and which links and nodes they show to be slow."""

    samples: pd.DataFrame  # one row per measurement of one rail
    tolerance: float = Survey().tolerance
    source: str = "unknown hardware"  # for the titles of plots
    link_gbit_s: float | None = None  # of one rail
    peak_gb_s: float | None = None  # compared with the link rate if results are means over sizes
    findings: list[Finding] = field(default_factory=list)  # about how the samples were obtained

    def __post_init__(self) -> None:
        given = self.samples.reindex(columns=list(COLUMNS))
        if "busbw_gb_s" not in self.samples:  # the worker records only the two directions
            given["busbw_gb_s"] = given[["a_to_b_gb_s", "b_to_a_gb_s"]].min(axis="columns")
        given = given.assign(
            trial=given["trial"].fillna(given["launch"]), corrupt=given["corrupt"].isin([True])
        )
        absent = {"launch": 0, "trial": 0, "alone": False, "rail": 0, "spread": 0, "complete": True}
        settings = {name: getattr(self, name) or float("nan") for name in SETTINGS}
        self.samples = typed(given, COLUMNS, **absent).assign(**settings)

    @cached_property
    def rails(self) -> dict[int, Rail]:
        rows = self.samples.fillna({"busbw_gb_s": 0, "spread": 0}).itertuples()
        samples = (
            Sample(
                (row.node_a, row.node_b),
                row.rail,
                row.busbw_gb_s or None,
                row.alone,
                row.spread,
                row.trial,
                row.corrupt,
            )
            for row in rows
        )
        return {rail.index: rail for rail in rails_of(samples, self.tolerance)}

    @cached_property
    def suspects(self) -> list[Suspect]:
        return [suspect for rail in self.rails.values() for suspect in rail.suspects()]

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The `node_a` and `node_b` of each pair that was measured."""
        return self.samples[["node_a", "node_b"]].drop_duplicates()

    @cached_property
    def nodes(self) -> list[str]:
        return nodes_in(self.pairs)

    @property
    def unit(self) -> str:
        """What was paired: `node`, or on one machine `GPU` or `rank`."""
        local = re.fullmatch(r"(GPU|rank) \d+", self.nodes[0])
        return local[1] if local else "node"

    @cached_property
    def is_imported(self) -> bool:
        """Whether the samples come from logs, so that nothing could be retested."""
        return bool(self.samples["round"].isna().all())

    @cached_property
    def per_rail(self) -> pd.DataFrame:
        """One row per pair and rail: the measurement that decides its `verdict`."""
        rows, rails = self.samples, self.rails
        rates = [rails[rail].rates[a, b] for a, b, rail in rows[LINK].itertuples(index=False)]
        rows = rows.assign(measured_again=rows.groupby(LINK)["alone"].transform("any"))
        links = rows[rows["busbw_gb_s"].fillna(0) == rates].sort_values("corrupt", kind="stable")
        links = links.drop_duplicates(LINK, keep="last").sort_index()
        bad = [(a, b) in rails[rail].bad for a, b, rail in links[LINK].itertuples(index=False)]
        verdict = (
            pd.Series("slow", links.index).where(bad, "ok").mask(links["error"].notna(), "failed")
        )
        return links.assign(verdict=verdict, share=self.share_of_healthy(links))

    def share_of_healthy(self, rows: pd.DataFrame) -> pd.Series:
        """Each row's bandwidth, as a fraction of the healthy bandwidth of its rail."""
        healthy = {index: rail.healthy for index, rail in self.rails.items()}
        return rows["busbw_gb_s"] / rows["rail"].map(healthy)

    @property
    def healthy_gb_s(self) -> float:
        """The bandwidth of a healthy link: the median over the rails."""
        return float(pd.Series([rail.healthy for rail in self.rails.values()]).median())

    @property
    def threshold(self) -> float:
        """The fraction of the healthy bandwidth below which a link is slow, on any rail."""
        return min(rail.threshold for rail in self.rails.values())

    def is_proven(self, suspect: Suspect) -> bool:
        if not self.is_imported:
            return suspect.confirmed
        # One or two healthy pairs may be fast by chance, so then only a large loss counts.
        rail = self.rails[suspect.rail]
        rate = median(rail.rates[pair] for pair in suspect.pairs)
        is_large = rate < rail.healthy * rail.threshold**2
        return is_large or len(rail.rates) - len(rail.bad) >= 3 or not rail.healthy > 0

    @cached_property
    def faulty_nodes(self) -> dict[str, list[Suspect]]:
        """The nodes at fault, each with one suspect per bad rail."""
        by_node = defaultdict(list)
        for suspect in self.suspects:
            if suspect.kind == "node":
                by_node[suspect.nodes[0]].append(suspect)
        return {node: by_node[node] for node in sorted(by_node, key=natural)}

    @property
    def excluded(self) -> list[str]:
        """The nodes to exclude from jobs. Names that are unsafe in a command are left out."""
        proven = [node for node, own in self.faulty_nodes.items() if any(map(self.is_proven, own))]
        return list(filter(is_safe_name, proven))

    def links_of(self, *suspects: Suspect) -> pd.DataFrame:
        keys = [(*pair, suspect.rail) for suspect in suspects for pair in suspect.pairs]
        return self._by_link.loc[keys].reset_index()

    @cached_property
    def _by_link(self) -> pd.DataFrame:
        return self.per_rail.set_index(LINK).sort_index()


def nodes_in(pairs: pd.DataFrame) -> list[str]:
    return sorted({*pairs["node_a"], *pairs["node_b"]}, key=natural)
