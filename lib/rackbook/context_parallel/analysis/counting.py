"""Counting the blocks of every plan on every batch. This does not need torch."""

import runpy
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from rackbook import prose
from rackbook.context_parallel.analysis.batches import masks_of
from rackbook.context_parallel.analysis.summary import best_plan, summarize
from rackbook.context_parallel.planning.masks import Mask
from rackbook.context_parallel.planning.plans import METHODS, Method, Plan, plan
from rackbook.context_parallel.spec import BASELINE, Study
from rackbook.errors import UsageError, one_line
from rackbook.inputs.paths import expand_user
from rackbook.notebook.progress import Progress

_MAX_SCALED_RANKS = 1024


@dataclass(frozen=True)
class Counts:
    """The block counts of every plan. See `count` for the tables."""

    study: Study
    batches: pd.DataFrame
    typical: int  # the batch with the median imbalance under the baseline plan
    plans: dict[str, Plan]  # for the typical batch
    scaling: pd.DataFrame

    @property
    def summary(self) -> pd.DataFrame:
        """One row per plan, over all batches."""
        return summarize(self.batches)

    @property
    def shares(self) -> pd.DataFrame:
        """One row per plan and rank, for the typical batch."""
        columns = ("work", "remote", "remote_share")
        tables = {
            name: pd.DataFrame({column: getattr(made, column) for column in columns})
            for name, made in self.plans.items()
        }
        shares = pd.concat(tables, names=["plan", "rank"]).reset_index()
        return shares.rename(columns={"work": "work_blocks", "remote": "remote_blocks"})

    @property
    def best(self) -> str:
        """The name of the recommended plan."""
        return best_plan(self.summary)

    @property
    def sequence(self) -> str:
        """A label for the mask and the sequence length."""
        study, tokens = self.study, self.batches["tokens"]
        mask = {
            "documents": "custom block mask" if study.block_mask else "packed documents",
            "causal": "causal mask",
            "sliding_window": f"sliding window of {study.window:,}",
            "prefix_lm": f"prefix of {study.prefix:,}",
        }[study.mask]
        mask += " in packed documents" if study.documents and study.mask != "documents" else ""
        size = f"{'up to ' * (tokens.nunique() > 1)}{prose.count(tokens.max(), 'token')}"
        return f"{mask}, {size}"

    @property
    def setting(self) -> str:
        """A label for the mask, the sequence length and the number of ranks."""
        return f"{self.sequence} on {prose.count(self.study.ranks, 'rank')}"

    @property
    def typical_label(self) -> str:
        """`setting`, followed by the number of the typical batch if there are several batches."""
        tokens = self.batches.groupby("batch")["tokens"].first()
        size = f" ({tokens[self.typical]:,} tokens)" if tokens.nunique() > 1 else ""
        return self.setting + (f", batch {self.typical}{size}" if len(tokens) > 1 else "")


def count(study: Study, *own: Method) -> Counts:
    """Count the work and communication per rank, for every plan and batch of a `Study`.

    `own` are further plans, as functions like the `method` of `plan`. The result has four tables:

    summary: per plan, `imbalance`, `worst_imbalance` (of one batch), `bound`, `speedup` (over
        head_tail), `remote_share`, `most_remote_share` (of one rank) and `planning_ms`.
    batches: per batch and plan, similar columns, and `tokens`, `documents` and `padding`.
    shares: per plan and rank, `work_blocks`, `remote_blocks` and `remote_share`.
    scaling: per number of `ranks` and plan, the columns of `batches`.

    The last two are for the `typical` batch, which has the median imbalance under head_tail.
    """
    methods = dict(_methods(study, own))
    rows, total = [], study.batch_count
    with Progress("counting") as progress:
        for batch, mask in enumerate(masks_of(study)):
            progress.update(f"batch {batch + 1} of {total}", batch / total)
            for name, method in methods.items():
                rows.append({"batch": batch, **_row(name, method, mask, study.ranks)})
    batches = pd.DataFrame(rows)
    baseline = batches[batches["plan"] == BASELINE].sort_values("imbalance", kind="stable")
    typical = int(baseline["batch"].iloc[(len(baseline) - 1) // 2])
    mask = next(islice(masks_of(study), typical, None))
    plans = {name: plan(mask, study.ranks, method=method) for name, method in methods.items()}
    return Counts(study, batches, typical, plans, pd.DataFrame(_scale(methods, mask, study.ranks)))


def _row(name: str, method: Method, mask: Mask, ranks: int) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        made = plan(mask, ranks, method=method)
    except Exception as error:
        cause = one_line(error)
        raise UsageError(f"the plan {name} failed on {ranks:,} ranks: {cause}") from error
    seconds = time.perf_counter() - start
    return {
        "plan": name,
        "ranks": ranks,
        "tokens": mask.tokens,
        "documents": len(mask.documents),
        "padding": made.padding,
        "busiest_blocks": made.work.max(),
        "mean_blocks": made.work.mean(),
        "imbalance": made.imbalance,
        "bound": made.bound,
        "remote_share": made.remote_share.mean(),
        "most_remote_share": made.remote_share.max(),
        "planning_ms": seconds * 1e3,
    }


def _scale(methods: dict[str, Method], mask: Mask, requested: int) -> Iterator[dict[str, Any]]:
    powers = 2 ** np.arange(1, min(_MAX_SCALED_RANKS, mask.blocks // 2).bit_length())
    for ranks in sorted({requested, *powers.tolist()}):
        for name, method in methods.items():
            with suppress(UsageError):  # a user's plan may not support every number of ranks
                yield _row(name, method, mask, ranks)


def _methods(study: Study, own: tuple[Method, ...]) -> Iterator[tuple[str, Method]]:
    named = [(name.rpartition(":")[2], METHODS.get(name) or _load(name)) for name in study.plans]
    taken = set(METHODS)
    for name, method in named + [(getattr(method, "__name__", "own"), method) for method in own]:
        while name in taken and method is not METHODS.get(name):
            name = f"own_{name}"
        taken.add(name)
        yield name, method


def _load(reference: str) -> Method:
    """Load the function that `file.py:name` or `module:name` refers to."""
    source, _, name = reference.rpartition(":")
    try:
        is_file = source.endswith(".py")
        scope = runpy.run_path(str(expand_user(source))) if is_file else vars(import_module(source))
    except Exception as error:
        cause = one_line(error)
        raise UsageError(f"cannot load the plan {reference}: {cause}") from error
    functions = {key: value for key, value in scope.items() if callable(value)}
    if name not in functions:
        raise UsageError(f"{source} has no function {name!r}. {prose.suggest(name, functions)}")
    method: Method = functions[name]
    return method


def require_counts(source: object, function: str) -> None:
    if not isinstance(source, Counts):
        raise UsageError(f"`{function}` needs the result of `count`. One table is not enough.")


def table_of(source: object, name: str, columns: list[str]) -> pd.DataFrame:
    """Take the table `name` from a `Counts`, or check that a given table can replace it."""
    table = getattr(source, name, None) if isinstance(source, Counts) else source
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise UsageError(f"pass the `{name}` table, with values of {prose.listing(columns)}.")
    return table


def summary_of(source: object) -> pd.DataFrame:
    """The summary of a `Counts`, or of its `batches` or `summary` table."""
    if isinstance(source, pd.DataFrame) and {"batch", "busiest_blocks"} <= set(source):
        return summarize(source)
    return table_of(source, "summary", ["plan", "imbalance", "bound", "speedup", "remote_share"])
