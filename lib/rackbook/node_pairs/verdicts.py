"""A survey's samples, with what follows from them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_number
from rackbook.node_pairs.evidence import Rail, Sample, Suspect, rails_of
from rackbook.record.findings import Finding
from rackbook.record.tables import typed

COLUMNS = {
    "launch": "int64",
    "trial": "int64",  # the launch, or among a pair's logs the run
    "round": "Int64",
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
    "complete": "bool",  # its launch reached its end
}


@dataclass
class Verdicts:
    samples: pd.DataFrame  # one row a measurement of one rail
    tolerance: float
    source: str  # what was measured, for a figure's title
    unit: str = "node"  # or on one machine `GPU` or `rank`
    logged: bool = False  # read from logs, so that nothing could be measured again
    link_gbit_s: float | None = None  # of one rail
    peak_gb_s: float | None = None  # to hold against that, where the rates are means over sizes
    findings: list[Finding] = field(default_factory=list)  # about how the samples came about

    def __post_init__(self) -> None:
        given = self.samples.reindex(columns=list(COLUMNS))
        given = given.assign(
            trial=given["trial"].fillna(given["launch"]), corrupt=given["corrupt"].isin([True])
        )
        absent = {"launch": 0, "trial": 0, "alone": False, "rail": 0, "spread": 0, "complete": True}
        self.samples = typed(given, COLUMNS, **absent)

    @cached_property
    def rails(self) -> list[Rail]:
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
        return rails_of(samples, self.tolerance)

    @cached_property
    def suspects(self) -> list[Suspect]:
        return [suspect for rail in self.rails for suspect in rail.suspects()]

    @cached_property
    def nodes(self) -> list[str]:
        return sorted({node for rail in self.rails for node in rail.nodes}, key=natural)

    @cached_property
    def links(self) -> pd.DataFrame:
        """One row a pair and rail: the measurement that it is judged by."""
        keys, rows = ["node_a", "node_b", "rail"], self.samples
        rails = {rail.index: rail for rail in self.rails}
        settled = [rails[rail].rates[a, b] for a, b, rail in rows[keys].itertuples(index=False)]
        rows = rows.assign(measured_again=rows.groupby(keys)["alone"].transform("any"))
        links = rows[rows["busbw_gb_s"].fillna(0) == settled].sort_values("corrupt", kind="stable")
        links = links.drop_duplicates(keys, keep="last").sort_index()
        bad = [(a, b) in rails[rail].bad for a, b, rail in links[keys].itertuples(index=False)]
        verdict = (
            pd.Series("slow", links.index).where(bad, "ok").mask(links["error"].notna(), "failed")
        )
        norms = links["rail"].map({rail.index: rail.norm for rail in self.rails})
        return links.assign(verdict=verdict, share=links["busbw_gb_s"] / norms)

    @property
    def norm(self) -> float:
        return float(pd.Series([rail.norm for rail in self.rails]).median())

    @property
    def limit(self) -> float:
        return min(rail.limit for rail in self.rails)

    def is_proven(self, suspect: Suspect) -> bool:
        if not self.logged:
            return suspect.confirmed
        # A norm that rests on a pair or two may be a lucky one, so only a gross loss counts there.
        rail = self.rails[0]
        is_gross = median(map(rail.rates.__getitem__, suspect.pairs)) < rail.norm * rail.limit**2
        return is_gross or len(rail.rates) - len(rail.bad) >= 3 or not rail.norm > 0

    @cached_property
    def accused(self) -> dict[str, list[Suspect]]:
        """The nodes at fault, each with one suspect for each of its bad rails."""
        by_node = defaultdict(list)
        for suspect in self.suspects:
            if suspect.kind == "node":
                by_node[suspect.nodes[0]].append(suspect)
        return {node: by_node[node] for node in sorted(by_node, key=natural)}

    @property
    def excluded(self) -> list[str]:
        """Names for Slurm's --exclude. One that no node could have stays out of a command."""
        proven = [node for node, own in self.accused.items() if any(map(self.is_proven, own))]
        return [n for n in proven if self.unit == "node" and re.fullmatch(r"\w[\w.-]*", n, re.A)]

    def links_of(self, *suspects: Suspect) -> pd.DataFrame:
        keys = [(*pair, suspect.rail) for suspect in suspects for pair in suspect.pairs]
        return self._by_key.loc[keys].reset_index()

    @cached_property
    def _by_key(self) -> pd.DataFrame:
        return self.links.set_index(["node_a", "node_b", "rail"]).sort_index()

    @property
    def scale(self) -> tuple[float, str]:
        """The factor from GB/s to the unit that rates read well in, and that unit."""
        return (8000, "Mbit/s") if self.norm < 0.5 else (1, "GB/s")

    def rate(self, gb_s: float) -> str:
        return f"{format_number(gb_s * self.scale[0])} {self.scale[1]}"
