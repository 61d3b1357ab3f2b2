"""From notebooks and settings to the points that will run, all checked before any does."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs import spec
from rackbook.inputs.units import label
from rackbook.inputs.values import Files, pairs, split
from rackbook.launch.job import Job, Variables
from rackbook.notebook.parameters import refuse_stale
from rackbook.prose import listing, squash, suggest
from rackbook.record.folder import safe_name
from rackbook.record.json_values import plain
from rackbook.record.provenance import is_tuning
from rackbook.record.secrets import Secrets
from rackbook.stats.variation import GOOD_LAUNCHES
from rackbook.suite.catalog import FOLDER, Notebook
from rackbook.suite.settings import Setting

MAX_POINTS = 1_000


@dataclass(frozen=True)
class Point:
    """One execution of one notebook."""

    name: str  # of its folder
    notebook: str  # a path
    parameters: dict[str, Any]  # all of them, with None for a default that the kernel computes
    given: list[str]  # those that are not left at their default
    swept: dict[str, Any] = field(default_factory=dict)
    by_name: bool = True  # asked for by name, so that being skipped is a failure

    def with_values(self, **values: Any) -> "Point":
        given = list(dict.fromkeys([*self.given, *values]))
        return replace(self, parameters=self.parameters | values, given=given)


def points(
    notebooks: Sequence[Notebook],
    settings: Sequence[Setting],
    preset: str,
    *,
    shared: Sequence[str] = (),
    interleave: bool = False,
) -> list[Point]:
    """Later settings override earlier ones.

    Every notebook takes the `shared` parameters of `Job`, and to `interleave` also `launches`.
    """
    shared = [*shared, *["launches"] * interleave]
    presets = {name: name for notebook in notebooks for name in notebook.presets}
    if preset not in presets:
        raise UsageError(f"there is no preset {preset!r}. {suggest(preset, presets)}")
    for setting in settings:
        if not any(_target(notebook, setting.key, shared) for notebook in notebooks):
            known = [name for notebook in notebooks for name in notebook.parameters]
            who = listing(notebook.name for notebook in notebooks)
            verb = "has" if len(notebooks) == 1 else "have"
            hint = suggest(setting.key, known)
            raise setting.refuse(f"{who} {verb} no parameter {setting.key!r}. {hint}")
    found = [point for one in notebooks for point in _expand(one, settings, preset, shared)]
    found = list(map(_with_launches, found)) if interleave else found
    seen: Counter[str] = Counter()
    for index, point in enumerate(found):
        seen[point.name.lower()] += 1
        if (repeat := seen[point.name.lower()]) > 1:
            found[index] = replace(point, name=f"{point.name}~{repeat}")
    return found


def _with_launches(point: Point) -> Point:
    if "launches" in point.given:
        return point
    return point.with_values(launches=enough_launches(point))


def enough_launches(point: Point) -> int:
    """The number of launches with which to compare a point with another."""
    return max(GOOD_LAUNCHES, point.parameters.get("launches") or 0)


def recheck(notebook: Notebook, point: Point) -> None:
    """Refuse a saved point whose values no longer hold, as where a file has gone."""
    _check(notebook, {name: Setting(name, point.parameters[name]) for name in point.given})


def _target(notebook: Notebook, key: str, shared: list[str]) -> str | None:
    """The parameter that a key sets. A tuning variable, such as NCCL_ALGO, goes into `env`."""
    if key in notebook.parameters:
        return key
    if is_tuning(key) and "env" in notebook.parameters:
        return key
    names = [*notebook.parameters, *shared]
    return next((name for name in names if squash(name) == squash(key)), None)


def _after(earlier: Setting | None, later: Setting, notebook: Notebook) -> Setting:
    """A later setting wins. But variables add up, as do files and sweeps on the command line."""
    kind = notebook.parameters[later.key].kind if later.key in notebook.parameters else None
    if earlier is None or earlier.swept != later.swept or not (earlier.value and later.value):
        return later
    if later.key == "env" and not later.swept:
        return replace(later, value=_check_env(earlier) | _check_env(later))
    if not earlier.origin and (later.swept or kind in (Files, Files | None)):
        return replace(later, value=[*split(earlier.value), *split(later.value)])
    return later


def _check_env(setting: Setting) -> dict[str, Any]:
    try:
        return pairs(setting.value)
    except UsageError as error:
        raise setting.refuse(f"env: {error}") from None


def _expand(
    notebook: Notebook, settings: Sequence[Setting], preset: str, shared: list[str]
) -> Iterator[Point]:
    # A default such as `size: Size = "8M"` must reach the kernel converted, like a typed value.
    values = {name: p.default for name, p in notebook.parameters.items() if p.needs_converting}
    chosen = {key: Setting(key, value, str(notebook.path)) for key, value in values.items()}
    for name, value in notebook.presets.get(preset, {}).items():
        setting = Setting(name, value, f"{notebook.path}, preset {preset}")
        key = name if is_tuning(name) else _target(notebook, name, list(spec.kinds(Job)))
        if key is None:
            hint = suggest(name, notebook.parameters)
            raise setting.refuse(f"the notebook has no parameter {name!r}. {hint}")
        chosen[key] = replace(setting, key=key)
    for setting in settings:
        if key := _target(notebook, setting.key, shared):
            chosen[key] = _after(chosen.get(key), replace(setting, key=key), notebook)
    sweeps = [setting for setting in chosen.values() if setting.swept]
    for sweep in sweeps:
        if sweep.value in ([], [None]):
            raise sweep.refuse(f"the sweep over {sweep.key} has no values. Add at least one.")
    if (size := math.prod(len(sweep.value) for sweep in sweeps)) > MAX_POINTS:
        raise UsageError(f"this sweep has {size:,} points, and the limit is {MAX_POINTS:,}.")
    for swept_to in product(*(sweep.value for sweep in sweeps)):
        here = {s.key: replace(s, value=value) for s, value in zip(sweeps, swept_to, strict=True)}
        parameters = _check(notebook, chosen | here)
        swept = {key: parameters.get(key, setting.value) for key, setting in here.items()}
        hidden = Secrets(parameters).hide(swept)
        name = "-".join([notebook.name, *(f"{k}={label(k, v)}" for k, v in hidden.items())])
        given = list(dict.fromkeys(key if key in parameters else "env" for key in chosen))
        yield Point(safe_name(name), str(notebook.path), parameters, given, swept)


def _check(notebook: Notebook, chosen: dict[str, Setting]) -> dict[str, Any]:
    """Every parameter's value, converted to its type and accepted by the notebook's specs."""
    kinds = spec.kinds(Job) | {name: p.kind for name, p in notebook.parameters.items()}
    values = {name: p.default for name, p in notebook.parameters.items() if not p.computed}
    try:
        for key, setting in chosen.items():
            if key in kinds:
                values[key] = spec.convert_field(key, setting.value, kinds[key])
        for key in (key for key in chosen if key not in kinds):
            variable = spec.convert_field(key, {key: chosen[key].value}, Variables)
            values["env"] = pairs(values.get("env") or {}) | variable
        defaults = {name: p.default for name, p in notebook.parameters.items()}
        changed = [
            k for k, it in chosen.items() if defaults.get(k) not in (it.value, values.get(k))
        ]
        refuse_stale(notebook.parameters, changed)
        for checker in notebook.specs:
            checked = vars(spec.build(checker, values))
            values |= {name: value for name, value in checked.items() if name in values}
    except spec.FieldError as error:
        if error.field in chosen:
            raise chosen[error.field].refuse(error) from None
        shared = " rackbook uses this name. Rename your parameter if it means something else."
        ours = error.field in spec.kinds(Job) and notebook.path.parent != FOLDER
        raise UsageError(f"{notebook.name}: {error}{shared * ours}") from None
    result: dict[str, Any] = plain(dict.fromkeys(notebook.parameters) | values)
    return result
