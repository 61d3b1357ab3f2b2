"""Which points of a sweep are alternatives, and which of them is worth confirming."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rackbook.record.result import Result
from rackbook.record.tables import case_name, per_launch
from rackbook.report.columns import metric_heading
from rackbook.stats.comparison import TOLERANCE
from rackbook.stats.ranking import Case, Contrast, Launches, scores

DEFAULT = "default"


@dataclass
class Ranking:
    """The points of a sweep that do the same work with different settings."""

    points: dict[str, Result]  # by the name of the setting
    workload: str  # the notebook, and the swept values that all these points share
    swept_variables: set[str]
    confirmations: dict[str, Result]  # the run's results that are not points, by folder name

    @property
    def baseline(self) -> str:
        """The setting to beat: no swept variable set, or else the first value of a parameter."""
        return DEFAULT if self.swept_variables else next(iter(self.points))

    @property
    def is_tuning(self) -> bool:
        """Whether to recommend a setting. A parameter such as a size may change the work itself."""
        is_interleaved = any(it.environment.get("interleaved") for it in self.points.values())
        return bool(self.swept_variables) or is_interleaved

    @cached_property
    def excluded(self) -> dict[str, str]:
        """The settings that must not be recommended, each with the reason."""
        return {name: why for name, it in self.points.items() if (why := self.objection(it))}

    @cached_property
    def launches(self) -> dict[str, Launches]:
        """The values of the settings to rank. A baseline with a problem is still the baseline."""
        return {
            name: launches_of(result)
            for name, result in self.points.items()
            if result.status == "passed" and result.has_metrics
            if name == self.baseline or name not in self.excluded
        }

    @cached_property
    def scores(self) -> dict[str, float]:
        return scores(self.launches)

    @cached_property
    def contrasts(self) -> dict[str, Contrast]:
        """Each setting compared with the baseline, if that was measured. The best comes first."""
        if (baseline := self.launches.get(self.baseline)) is None:
            return {}
        others = (name for name in self.scores if name != self.baseline)
        return {name: Contrast.of(baseline, self.launches[name]) for name in others}

    @cached_property
    def candidate(self) -> str | None:
        """The best setting that may beat the baseline, and that is worse than it in no case."""
        if self.baseline not in self.points:  # only the confirmation will measure it
            return next(iter(self.scores), None)
        for name, contrast in self.contrasts.items():
            needed = 1 if contrast.better else 1 + TOLERANCE
            if contrast.overall_gain > needed and not contrast.worse:
                return name
        return None

    @property
    def confirmation(self) -> list[Result]:
        """The new results of the baseline and of the candidate, if both have started."""
        if not self.candidate:
            return []
        names = confirmation_names(self.points[self.candidate].folder.path.name)
        results = [self.confirmations[name] for name in names if name in self.confirmations]
        return results if results[1:] else []

    def objection(self, result: Result) -> str | None:
        """Why a result's setting must not be recommended, if there is a reason."""
        if result.status != "passed":
            return f"{result.status}: {result.error or 'it has not ended.'}"
        for found in result.findings:
            is_unused = found.code == "no-effect" and self.swept_variables & {*found.subjects}
            if found.level == "problem" or is_unused:
                return found.text
        return None if result.has_metrics else "It saved no metrics."


def rankings(results: Sequence[Result]) -> Iterator[Ranking]:
    """Group a run's results. If variables are swept, other swept values define the workload."""
    others = {result.folder.path.name: result for result in results if not result.point}
    groups: dict[str, list[Result]] = {}
    for result in (result for result in results if result.point and "node" not in result.point):
        keys = _variable_keys(result) or result.point.keys() - {"nodes"}
        shared = [f"{key}={text}" for key, text in result.labels.items() if key not in keys]
        groups.setdefault(", ".join([result.notebook, *shared]), []).append(result)
    for workload, group in groups.items():
        has_variables = bool(_variable_keys(group[0]))
        values = [(it.parameters["env"] or {}) if has_variables else it.labels for it in group]
        swept = {key for own in values for key in own if len({it.get(key) for it in values}) > 1}
        settings = [{key: text for key, text in own.items() if key in swept} for own in values]
        names = [" ".join(f"{k}={v}" for k, v in own.items()) or DEFAULT for own in settings]
        if swept and any(result.has_metrics for result in group):
            points = dict(zip(names, group, strict=True))
            yield Ranking(points, workload, swept if has_variables else set(), others)


def _variable_keys(result: Result) -> set[str]:
    """The swept names that set environment variables: `env`, or a name such as NCCL_ALGO."""
    if not isinstance(result.parameters.get("env", ""), dict | None):
        return set()
    return {key for key in result.point if key == "env" or key not in result.parameters}


def confirmation_names(point: str) -> tuple[str, str]:
    return f"{point}-confirmation-default", f"{point}-confirmation-candidate"


def launches_of(result: Result) -> Launches:
    values: dict[Case, list[float]] = {}
    for row in per_launch(result.tables["metrics"]).query("complete").itertuples():
        case = Case(case_name(row), metric_heading(row.metric, row.unit), row.better)
        values.setdefault(case, []).extend([row.value] if math.isfinite(row.value) else [])
    return values
