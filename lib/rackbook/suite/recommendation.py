"""The ranking section of the index: the ranks, the confirmation, and the setting to use."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record import tables
from rackbook.record.findings import Finding, Level
from rackbook.record.folder import Folder, RunFolder
from rackbook.record.result import Result
from rackbook.record.secrets import Secrets
from rackbook.report import environment
from rackbook.report.display import Table
from rackbook.stats.ranking import ALL_CASES, Case, Contrast, ranks
from rackbook.suite.ranking import DEFAULT, Ranking, launches_of, rankings

_MOST_SECTIONS = 24
_CELLS = {"best": "{0}", "tied": "{0} (tied)", "worse": "{0} ({1:.2f}×)", "unknown": "{0} (?)"}


def sections(run: RunFolder, results: Sequence[Result]) -> tuple[list[Any], list[Finding]]:
    """Save the table `ranking`. Return the sections of the page, and their findings."""
    shown, findings, saved = [], [], []
    for ranking in rankings(results):
        ranked = ranks(ranking.launches)
        saved.append(ranked.assign(workload=ranking.workload))
        answer = conclusion(ranking)
        if ranking.is_tuning:
            findings += [answer, *_exclusions(ranking)]
        is_confirmed = answer.code == "best-setting"
        contrast = _confirmed_contrast(ranking)
        shown.append(
            {
                "workload": ranking.workload,
                "answer": answer,
                "overall": _overall_table(ranking, ranked),
                "ranks": _rank_table(ranking, ranked),
                "confirmation": contrast and _confirmation_table(ranking, contrast),
                "lines": _lines(ranking) if is_confirmed else None,
            }
        )
    if saved:
        tables.save(Folder(run.path), "ranking", pd.concat(saved), Secrets({}))
    return shown[:_MOST_SECTIONS], findings


def conclusion(ranking: Ranking) -> Finding:
    """Say which setting to use. Only a gain that new launches have confirmed is recommended."""
    name, baseline = ranking.candidate, _baseline(ranking)

    def finding(level: Level, code: str, text: str) -> Finding:
        return Finding(level, code, f"{ranking.workload}: {text}", [name] if name else [])

    if not ranking.is_tuning:
        text = "a parameter may change the work itself, so no value is recommended. If the values "
        return finding("info", "ranked", f"{text}are alternatives, run this with `--interleave`.")
    if not name and not ranking.contrasts:
        text = f"no setting could be compared with {baseline}, so there is no recommendation."
        return finding("warning", "nothing-ranked", text)
    contrast = _confirmed_contrast(ranking)
    if not name:
        name = next((own for own, found in ranking.contrasts.items() if found.better), None)
        if not name:
            text = f"no setting is measurably better than {baseline}."
            return finding("info", "default-is-best", text)
        contrast = ranking.contrasts[name]
    if not contrast:
        reasons = filter(None, map(ranking.objection, ranking.confirmation))
        why = next(reasons, "Its confirmation has not run.")
        text = f"{name} ranks first, but it is not confirmed, and so not recommended. {why}"
        return finding("warning", "not-confirmed", text)
    if contrast.better and (contrast.worse or contrast.overall_gain <= 1):
        gain = _describe(contrast, contrast.better[0])
        loss = _describe(contrast, contrast.worse[0] if contrast.worse else ALL_CASES)
        text = (
            f"compared with {baseline}, {name} gives {gain}, but {loss}. It is not recommended. "
            "To decide, sweep only the cases that your job uses."
        )
        return finding("info", "trade-off", text)
    launches = count(ranking.confirmation[0].parameters["launches"], "new launch")
    overall, comparison = next(iter(contrast.comparisons.items()))
    evidence = f"{launches} of each gave {_describe(contrast, overall)}"
    if contrast.better:
        if contrast.better[0] != overall:
            evidence += f", and {_describe(contrast, contrast.better[0])}"
        text = f"use `{name}`. It is better than {baseline}: {evidence}. {_scope(ranking)}"
        return finding("info", "best-setting", text.strip())
    if comparison.verdict == "inconclusive" and not contrast.worse:
        text = (
            f"{name} ranks first, but a gain over {baseline} is not confirmed: {evidence}, which "
            f"is within the noise. To decide, use `-p launches={comparison.launches_needed}`."
        )
        return finding("warning", "not-confirmed", text)
    text = f"no setting is measurably better than {baseline}. {name} ranked first, but {evidence}."
    return finding("info", "default-is-best", text)


def _confirmed_contrast(ranking: Ranking) -> Contrast | None:
    if not ranking.confirmation:
        return None
    default, candidate = ranking.confirmation
    if default.status != "passed" or not default.has_metrics or ranking.objection(candidate):
        return None
    contrast = Contrast.of(launches_of(default), launches_of(candidate))
    return contrast if contrast.comparisons else None


def _baseline(ranking: Ranking) -> str:
    return "the default" if ranking.baseline == DEFAULT else ranking.baseline


def _describe(contrast: Contrast, case: Case) -> str:
    what = "the mean of all cases" if case == ALL_CASES else f"{case.name}, {case.metric}"
    if not 0 < (gain := contrast.gain(case)) < math.inf:
        return f"no ratio for {what}"
    return f"a {'gain' if gain >= 1 else 'loss'} of {abs(gain - 1):.0%} in {what}"


def _scope(ranking: Ranking) -> str:
    """Advice holds only for the hardware, the number of nodes and the NCCL that were measured."""
    recorded = ranking.confirmation[1].environment
    if not (nodes := recorded.get("nodes")):
        return ""
    nccl = recorded.get("versions", {}).get("nccl")
    where = f"{count(len(nodes), 'node')} ({environment.hardware(recorded)})"
    return f"This was measured on {where}{f' with NCCL {nccl}' if nccl else ''}."


def _exclusions(ranking: Ranking) -> list[Finding]:
    if not (names := [name for name in ranking.excluded if name != ranking.baseline]):
        return []
    text = (
        f"{ranking.workload}: {count(len(names), 'setting')} cannot be recommended "
        f"({listing(names)}). {names[0]}: {ranking.excluded[names[0]]}"
    )
    return [Finding("warning", "setting-excluded", text, names)]


def _lines(ranking: Ranking) -> list[str]:
    result = ranking.points[str(ranking.candidate)]
    if not ranking.swept_variables:
        return [f"-p {shlex.quote(f'{key}={text}')}" for key, text in result.labels.items()]
    env = result.parameters["env"]
    return [
        f"export {key}={shlex.quote(env[key])}" for key in env if key in ranking.swept_variables
    ]


def _overall_table(ranking: Ranking, ranked: pd.DataFrame) -> Table:
    reference = ranking.baseline if ranking.baseline in ranking.scores else None
    base = ranking.scores[reference] if reference else max(ranking.scores.values(), default=1)
    counts = pd.crosstab(ranked["setting"], ranked["standing"])
    counts = counts.reindex(columns=["best", "tied", "worse"], fill_value=0)
    table = pd.DataFrame(index=list(dict.fromkeys([*ranking.scores, *ranking.excluded])))
    table["score"] = pd.Series(ranking.scores, dtype=float) / base
    table = table.join(counts).assign(note=pd.Series(ranking.excluded, dtype=object))
    relative_to = _baseline(ranking) if reference else "the best"
    caption = (
        f"The score is the geometric mean of all cases, relative to {relative_to}. "
        "Higher is better. The next columns count the cases in which a setting is the best, is "
        "tied with the best within noise, or is worse."
    )
    table = table.rename_axis("setting").dropna(axis="columns", how="all").reset_index()
    return Table(table, caption, {"score": "{:.2f}×".format})


def _rank_table(ranking: Ranking, ranked: pd.DataFrame) -> Table:
    cells = [_CELLS[row.standing].format(row.rank, row.ratio) for row in ranked.itertuples()]
    by_case = ranked.assign(cell=cells).set_index(["case", "metric", "setting"])
    table = by_case["cell"].unstack(sort=False).reindex(columns=list(ranking.scores))
    table.insert(0, "best value", by_case.query("rank == 1")["value"].droplevel("setting"))
    caption = (
        "The rank of each setting in each case. A setting that is significantly worse shows its "
        "value relative to the best. (?) means fewer than 3 launches, which cannot show a tie."
    )
    return Table(table, caption, {"best value": format_number}, "No setting can be ranked.")


def _confirmation_table(ranking: Ranking, contrast: Contrast) -> Table:
    rows = [
        (case.name, case.metric, found.verdict, found.ratio, *found.interval)
        for case, found in contrast.comparisons.items()
    ]
    caption = (
        "The best of many results is partly luck, so the winner was measured again in new, "
        f"interleaved launches. The ratio is {ranking.candidate} divided by {_baseline(ranking)}."
    )
    columns = ["case", "metric", "verdict", "ratio", "95% low", "95% high"]
    return Table(pd.DataFrame(rows, columns=columns), caption)
