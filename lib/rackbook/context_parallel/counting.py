"""Every plan on every batch, by counting blocks. Nothing here needs torch."""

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
from rackbook.context_parallel.batches import masks_of
from rackbook.context_parallel.masks import Mask
from rackbook.context_parallel.plans import METHODS, Method, Plan, plan
from rackbook.context_parallel.spec import BASELINE, Study
from rackbook.errors import UsageError, one_line
from rackbook.inputs.paths import expand_user
from rackbook.notebook.progress import Progress

_AS_GOOD = 1.01  # plans this close in balance are told apart by their communication
_MOST_SCALED_RANKS = 1024


@dataclass(frozen=True)
class Counts:
    """How the plans did. The typical batch is the one in the middle by head-tail's imbalance."""

    study: Study
    batches: pd.DataFrame  # one row a batch and plan
    typical: int
    plans: dict[str, Plan]  # of the typical batch
    scaling: pd.DataFrame  # the same batch, one row a number of ranks and plan

    @property
    def summary(self) -> pd.DataFrame:
        """One row a plan. A batch weighs as much in the imbalance as its attention takes long."""
        plans = self.batches.groupby("plan", sort=False)
        busiest, mean = plans["busiest_blocks"].sum(), plans["mean_blocks"].sum()
        columns = {
            "imbalance": busiest / mean,
            "worst_imbalance": plans["imbalance"].max(),
            "bound": np.average(self.batches["bound"], weights=self.batches["mean_blocks"]),
            "speedup": busiest[BASELINE] / busiest,
            "remote_share": plans["remote_share"].mean(),
            "most_remote_share": plans["most_remote_share"].mean(),
            "planning_ms": plans["planning_ms"].median(),
        }
        return pd.DataFrame(columns).reset_index()

    @property
    def shares(self) -> pd.DataFrame:
        """One row a plan and rank, on the typical batch."""
        columns = ("work", "remote", "remote_share")
        tables = {
            name: pd.DataFrame({column: getattr(made, column) for column in columns})
            for name, made in self.plans.items()
        }
        shares = pd.concat(tables, names=["plan", "rank"]).reset_index()
        return shares.rename(columns={"work": "work_blocks", "remote": "remote_blocks"})

    @property
    def best(self) -> str:
        """Of the best balanced plans the one with least remote data, and of equals the simplest."""
        summary = self.summary
        even = summary[summary["speedup"] * _AS_GOOD >= summary["speedup"].max()]
        lean = even[even["remote_share"] <= even["remote_share"].min() + 0.01]
        return BASELINE if BASELINE in set(lean["plan"]) else str(lean["plan"].iloc[0])

    @property
    def sequence(self) -> str:
        """The mask and its length, in words."""
        study, tokens = self.study, self.batches["tokens"]
        mask = {
            "documents": "a given block mask" if study.block_mask else "packed documents",
            "causal": "a causal mask",
            "sliding_window": f"a sliding window of {study.window:,}",
            "prefix_lm": f"a prefix of {study.prefix:,}",
        }[study.mask]
        mask += " in packed documents" if study.documents and study.mask != "documents" else ""
        size = f"{'up to ' * (tokens.nunique() > 1)}{prose.count(tokens.max(), 'token')}"
        return f"{mask}, {size}"

    @property
    def setting(self) -> str:
        return f"{self.sequence} on {prose.count(self.study.ranks, 'rank')}"


def count(study: Study, *own: Method) -> Counts:
    """Count the study's plans, and any functions of your own, on each of its batches."""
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


def _scale(methods: dict[str, Method], mask: Mask, asked: int) -> Iterator[dict[str, Any]]:
    powers = 2 ** np.arange(1, min(_MOST_SCALED_RANKS, mask.blocks // 2).bit_length())
    for ranks in sorted({asked, *powers.tolist()}):
        for name, method in methods.items():
            with suppress(UsageError):  # a user's plan need not suit every number of ranks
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
    """The function meant by `file.py:name` or `module:name`."""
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
