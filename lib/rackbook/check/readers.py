"""The results of a check's stages, and the nodes that they cover."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from rackbook.check.spec import STAGES, Acceptance
from rackbook.errors import UsageError
from rackbook.inputs.paths import natural
from rackbook.prose import count, listing
from rackbook.record import failures
from rackbook.record.findings import Finding
from rackbook.record.result import Result, load, results_in
from rackbook.run import Run


@dataclass(eq=False)
class Stage:
    """One run of one of the four notebooks."""

    result: Result

    @property
    def notebook(self) -> str:
        return self.result.notebook

    @property
    def has_passed(self) -> bool:
        return self.result.status == "passed"

    @property
    def is_imported(self) -> bool:
        return not failures.hosts_of(self.result) and self.has_passed

    @property
    def on_cpu(self) -> bool:
        return self.result.environment.get("device") == "cpu"

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A saved table, or these columns of it. What the run did not save is empty."""
        return self.result.tables.get(name, pd.DataFrame()).reindex(columns=columns)

    @cached_property
    def hosts(self) -> set[str]:
        """The nodes that it ran on, or that its imported files name. Empty if they are unknown."""
        if known := failures.lost(self.result).union(failures.hosts_of(self.result)):
            return known
        tables = self.table("devices", ["host"]), self.table("pairs", ["node_a", "node_b"])
        return {host for table in tables for host in table.to_numpy().flat}

    def nodes_in(self, finding: Finding) -> set[str]:
        return {subject for subject in map(str, finding.subjects) if subject in self.hosts}


@dataclass
class Stages:
    """All that a verdict rests on. `rules` has the outcomes of the site's rules."""

    all: list[Stage]
    rules: list[Finding] = field(default_factory=list)

    def of(self, notebook: str) -> list[Stage]:
        """The runs of one notebook that passed, the one with the most nodes first."""
        passed = [stage for stage in self.all if stage.notebook == notebook and stage.has_passed]
        return sorted(passed, key=lambda it: (len(it.hosts), it.result.started), reverse=True)

    def table(self, notebook: str, name: str, columns: Sequence[str]) -> pd.DataFrame:
        """Some columns of one table, from every run of a notebook that passed."""
        parts = [stage.table(name, columns) for stage in self.of(notebook)]
        return pd.concat(parts or [pd.DataFrame(columns=columns)], ignore_index=True)

    @cached_property
    def nodes(self) -> list[str]:
        return sorted({host for stage in self.all for host in stage.hosts}, key=natural)

    @property
    def dates(self) -> str:
        first, *_, last = sorted(stage.result.started[:10] for stage in self.all * 2)
        return first if first == last else f"{first} to {last}"

    @property
    def hardware(self) -> str:
        """Such as "32 nodes with NVIDIA H100", or "4 nodes measured on CPUs"."""
        probed = [it for stage in self.all for it in stage.result.environment.get("nodes", [])]
        models = {gpu["name"] for node in probed for gpu in node["gpus"]}
        models = models or set(self.table("node_health", "devices", ["model"])["model"].dropna())
        models = models or set(self.table("collectives", "verdicts", ["gpu"])["gpu"].dropna())
        models -= {""}
        nodes = count(len(self.nodes), "node") if self.nodes else "imported results"
        if any(stage.on_cpu for stage in self.all):
            return f"{nodes} measured on CPUs"
        return f"{nodes} with {listing(sorted(models), 3)}" if models else nodes

    @property
    def description(self) -> str:
        """The cluster, its hardware and the date."""
        names = {stage.result.environment.get("cluster") for stage in self.all} - {None}
        machine = self.nodes[0] if len(self.nodes) == 1 else ""
        where = f"cluster {listing(sorted(map(str, names)))}" if names else machine
        return ", ".join(filter(None, [where, self.hardware, self.dates]))

    def setting(self, name: str) -> str | None:
        """An entry of the environment, such as `launcher`, from the first run that has it."""
        return next(filter(None, (it.result.environment.get(name) for it in self.all)), None)


def read_stages(acceptance: Acceptance, run: Run) -> Stages:
    """Load the runs of node_health, node_pairs, collectives and training that are to be judged.

    `stages.of("training")` lists one notebook's runs, each with its `result` and `table(name)`.
    """
    found = {
        result.folder.path.resolve(): Stage(result)
        for folder in acceptance.runs or [str(run.folder.parent)]
        for result in results_in(folder).values()
        if result.notebook in STAGES
    }
    if not found:
        raise UsageError("there is nothing to judge. Set `runs`, or run `rackbook check`.")
    order = sorted(found.values(), key=lambda it: (STAGES.index(it.notebook), it.result.started))
    rules = [it for it in load(run.folder).findings if it.code.startswith("expectation-")]
    return Stages(order, rules)
