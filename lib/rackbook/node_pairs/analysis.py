"""The measurements of a survey, and the verdicts that follow from them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.node_pairs.diagnosis import (
    Rail,
    Sample,
    Suspect,
    healthy_rate,
    rails_of,
)
from rackbook.node_pairs.spec import Survey
from rackbook.record.exclusion import is_safe_name
from rackbook.record.findings import Finding
from rackbook.record.tables import typed

LINK = ["node_a", "node_b", "rail"]  # the columns that identify a link
# Stored as columns of the samples, so that a saved table gives the same verdicts when it is loaded.
SETTINGS = ["tolerance", "source", "link_gbit_s", "peak_gb_s", "largest_bytes"]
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
    "nvlink_domain": "string",  # that both nodes are in, named after one of its nodes
    "nvlink": "bool",  # there is such a domain, so the network was not used
    "largest_gb_s": "float64",  # for logs of several sizes: at the largest size
    "bus_ids_a": "string",  # for logs: the PCI bus ids of the GPUs of node_a
    "bus_ids_b": "string",
}
COLLAPSE = 0.3  # the loss at the largest size that counts. One size is noisier than an average.
_SILENT = r"stopped early$|contains no run$| hung for | died while "


@dataclass
class Verdicts:
    """The measurements of a survey, and which links and nodes they show to be slow."""

    samples: pd.DataFrame  # one row per measurement of one rail
    tolerance: float = Survey().tolerance
    source: str = "unknown hardware"  # for the titles of plots
    link_gbit_s: float | None = None  # of one rail
    peak_gb_s: float | None = None  # compared with the link rate if results are means over sizes
    findings: list[Finding] = field(default_factory=list)  # about how the samples were obtained
    largest_bytes: float | None = None  # the size of `largest_gb_s`
    sizes: pd.DataFrame = field(default_factory=pd.DataFrame)  # for logs: a row per run and size

    def __post_init__(self) -> None:
        given = self.samples.reindex(columns=list(COLUMNS))
        if "busbw_gb_s" not in self.samples:  # the worker records only the two directions
            given["busbw_gb_s"] = given[["a_to_b_gb_s", "b_to_a_gb_s"]].min(axis="columns")
        given = given.assign(
            trial=given["trial"].fillna(given["launch"]),
            corrupt=given["corrupt"].isin([True]),
            nvlink=given["nvlink_domain"].notna(),
        )
        absent = {"launch": 0, "trial": 0, "alone": False, "rail": 0, "spread": 0, "complete": True}
        settings = {name: getattr(self, name) or float("nan") for name in SETTINGS}
        self.samples = typed(given, COLUMNS, **absent).assign(**settings)

    @cached_property
    def rails(self) -> dict[tuple[int, bool], Rail]:
        """The rails by their `rail` and `nvlink`. The network and NVLink are judged apart."""
        rails = []
        for nvlink, rows in self.samples.fillna({"busbw_gb_s": 0, "spread": 0}).groupby("nvlink"):
            healthy, threshold = self.healthy_at_largest(nvlink)
            samples = (
                Sample(
                    (row.node_a, row.node_b),
                    row.rail,
                    row.busbw_gb_s or None,
                    row.alone,
                    row.spread,
                    row.trial,
                    row.corrupt,
                    collapsed=row.largest_gb_s < healthy * threshold,
                )
                for row in rows.itertuples()
            )
            rails += rails_of(samples, self.tolerance, bool(nvlink))
        return {(rail.index, rail.nvlink): rail for rail in rails}

    def rail_of(self, link: Any) -> Rail:
        """The rail of a suspect, or of a row of the samples."""
        return self.rails[link.rail, link.nvlink]

    @cached_property
    def rail_count(self) -> int:
        return int(self.samples["rail"].nunique())

    @cached_property
    def is_all_nvlink(self) -> bool:
        return bool(self.samples["nvlink"].all())

    def healthy_at_largest(self, nvlink: bool) -> tuple[float, float]:
        """The healthy bandwidth at `largest_bytes`, and the fraction of it that counts as slow."""
        rates = self.samples.loc[self.samples["nvlink"] == nvlink, "largest_gb_s"]
        return healthy_rate(rates[rates > 0], max(COLLAPSE, self.tolerance))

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
        """One row per pair and rail: the measurement that decides its `verdict`.

        The `symptom` of a bad link is slow, error, or silent (it stopped without a message).
        """
        rows = self.samples
        rates = [self.rail_of(row).rates[row.node_a, row.node_b] for row in rows.itertuples()]
        rows = rows.assign(measured_again=rows.groupby(LINK)["alone"].transform("any"))
        links = rows[rows["busbw_gb_s"].fillna(0) == rates].sort_values("corrupt", kind="stable")
        links = links.drop_duplicates(LINK, keep="last").sort_index()
        bad = [(row.node_a, row.node_b) in self.rail_of(row).bad for row in links.itertuples()]
        verdict = (
            pd.Series("slow", links.index).where(bad, "ok").mask(links["error"].notna(), "failed")
        )
        symptom = verdict.replace({"ok": "", "failed": "error"})
        symptom = symptom.mask(links["error"].str.contains(_SILENT, na=False), "silent")
        return links.assign(verdict=verdict, share=self.share_of_healthy(links), symptom=symptom)

    @cached_property
    def recovered(self) -> pd.DataFrame:
        """The bad measurements of links that are healthy overall."""
        rows = self.samples.merge(self.per_rail.query("verdict == 'ok'")[LINK])
        floors = [rail.healthy * rail.threshold for rail in map(self.rail_of, rows.itertuples())]
        return rows[~(rows["busbw_gb_s"] >= floors)]

    def share_of_healthy(self, rows: pd.DataFrame) -> pd.Series:
        """Each row's bandwidth, as a fraction of the healthy bandwidth of its rail."""
        return rows["busbw_gb_s"] / [self.rail_of(row).healthy for row in rows.itertuples()]

    def healthy_on(self, nvlink: bool) -> float:
        """The bandwidth of a healthy link on NVLink or on the network: the median over rails."""
        rates = [rail.healthy for rail in self.rails.values() if rail.nvlink == nvlink]
        return float(pd.Series(rates, dtype=float).median())

    @property
    def healthy_gb_s(self) -> float:
        """The bandwidth of a healthy link. It is that of the network, if any pair used it."""
        return self.healthy_on(self.is_all_nvlink)

    @property
    def threshold(self) -> float:
        """The fraction of the healthy bandwidth below which a link is slow, on any rail."""
        return min(rail.threshold for rail in self.rails.values())

    def is_proven(self, suspect: Suspect) -> bool:
        if not self.is_imported:
            return suspect.confirmed
        # One or two healthy pairs may be fast by chance, so then only a large loss counts.
        rail = self.rail_of(suspect)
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
