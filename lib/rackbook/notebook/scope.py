"""A run's parameters, and the variables of the kernel that hold them."""

import os
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from numbers import Number
from typing import Any, get_origin

from rackbook.inputs import spec
from rackbook.inputs.values import required
from rackbook.launch.job import Job
from rackbook.notebook import history
from rackbook.record.findings import Finding
from rackbook.record.json_values import plain

_LONGEST = 1_000  # a longer list of numbers is data, not a parameter


class Scope:
    """The kernel's variables. Outside IPython there are none.

    `tagged` has the values of the parameters cell. Only `rackbook run` can provide it.
    """

    def __init__(self, shell: Any, tagged: Mapping[str, Any] | None) -> None:
        self._variables: dict[str, Any] = shell.user_ns if shell else {}
        self._all_cells: list[str] = shell.history_manager.input_hist_raw if shell else []
        self._tagged = tagged
        self._declared = history.in_kernel(self._cells)
        self._at_start: dict[str, Any] = {}
        self._infers = tagged is None

    @property
    def _cells(self) -> list[str]:
        cells = self._all_cells
        if self._tagged is not None:  # the runner has already checked the values that it injects
            cells = [cell for cell in cells if not history.is_injected(cell)]
        return history.of_current_notebook(cells)

    def explicit(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters to record for a notebook that passed all of them to `start`."""
        self._infers = False
        return {**self._snapshot(self._tagged or given.keys() & self._declared), **plain(given)}

    def inferred(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters to record for a notebook that left them in its variables."""
        names = self._declared if self._tagged is None else self._tagged
        # The notebook's own code reads the variable, which must not differ from the record.
        self._variables |= {name: value for name, value in given.items() if name in names}
        present = [name for name in names if name in self._variables]
        if self._tagged is None:
            present = list(filter(self._is_setting, present))
            self._convert(present)
        return {**self._snapshot(present), **plain(given)}

    def _snapshot(self, names: Collection[str]) -> dict[str, Any]:
        self._at_start = plain({n: self._variables[n] for n in names if n in self._variables})
        # The runner has None for a computed parameter, which an `if` may have left unset.
        tagged = (self._tagged or {}).items()
        known = {k: v for k, v in tagged if v is not None or k in self._at_start}
        return {**known, **self._at_start}

    def _is_setting(self, name: str) -> bool:
        """Other computed values are not recorded: they may be whole tables, or credentials."""
        value = self._variables[name]
        if not self._declared[name].computed or isinstance(value, Number | str | os.PathLike):
            return True
        is_short = isinstance(value, list | tuple | range) and len(value) <= _LONGEST
        return is_short and all(isinstance(item, Number) for item in value)

    def _convert(self, names: Collection[str]) -> None:
        """Plain papermill leaves values as text, and passes one number where a list is meant."""
        for name in names:
            value, parameter = self._variables[name], self._declared[name]
            is_text = isinstance(value, str) and not parameter.computed
            is_list = get_origin(required(parameter.kind)) is list
            is_lone = is_list and isinstance(value, Number | str)
            if (is_text or is_lone or parameter.needs_converting) and name not in spec.kinds(Job):
                self._variables[name] = spec.convert_field(name, value, parameter.kind)

    def fields(self, kind: type) -> dict[str, Any]:
        """The variables that match a spec's fields, even if `inferred` did not record them."""
        if not self._infers:
            return {}
        # Any cell may have its own `device` or `env`, so Job takes only declared parameters.
        names = self._declared if kind is Job else history.assigned(self._cells)
        found = (name for name in spec.kinds(kind) if name in names and name in self._variables)
        return {name: self._variables[name] for name in found}

    def changes(self, fields: Collection[str]) -> Iterator[Finding]:
        """Warn about parameters that were assigned again after the run started."""
        for name, value in self._at_start.items():
            if self._tagged is None and name not in fields and value in ([], {}, 0, ""):
                continue  # probably a variable in which a cell collects its results
            if name in self._variables and plain(self._variables[name]) != value:
                text = (
                    f"`{name}` was changed after `rackbook.start`, so this run still uses the "
                    "earlier value. To use the new value, run the cell with `rackbook.start` again."
                )
                yield Finding("warning", "parameter-changed", text, [name])

    def unused(self, parameters: Collection[str], fields: Collection[str]) -> Iterator[Finding]:
        """Warn about variables that were meant for one of the specs' `fields` but had no effect."""
        cells = self._cells
        unread = {*parameters, *(self._declared.keys() & self._variables)} - history.read(cells)
        for name in sorted(unread):
            if name not in fields and (near := get_close_matches(name, fields, 1, 0.8)):
                if history.is_corrected(cells, name, near[0]):
                    continue
                text = f"The parameter `{name}` is not used. Did you mean `{near[0]}`?"
            elif name in fields and name not in parameters:
                text = (
                    f"`{name}` had no effect. Set it in the parameters cell, and pass it to "
                    "`rackbook.start`."
                )
            else:
                continue
            yield Finding("warning", "parameter-unused", text, [name])
