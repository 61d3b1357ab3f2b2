"""Specs: frozen dataclasses that describe a measurement, and convert and check their fields."""

import dataclasses
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, TypeVar, get_type_hints

from rackbook.errors import UsageError
from rackbook.inputs.values import convert
from rackbook.prose import suggest

T = TypeVar("T")


class FieldError(UsageError):
    """An invalid value, with the name of the parameter that holds it."""

    def __init__(self, field: str, message: object) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field


def parameter(default: Any, help: str) -> Any:
    """Declare a field of a spec, with its default as a user would type it.

    This is the only place where a default is written. `scripts/sync_parameters.py` copies the
    default and the help into the notebook's parameters cell.
    """
    return dataclasses.field(default=default, metadata={"help": help})


def documented(spec: Any) -> Any:
    """Append the default and help of each field to a spec's docstring, for Shift-Tab."""
    entries = (
        f"{field.name} = {field.default!r}\n{textwrap.indent(field.metadata['help'], '    ')}"
        for field in dataclasses.fields(spec)
    )
    spec.__doc__ = "\n".join([inspect.getdoc(spec) or "", "", *entries])
    return spec


def kinds(spec: Any) -> dict[str, Any]:
    """Return the declared type of each field of a dataclass."""
    hints = get_type_hints(spec, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(spec)}


def convert_field(name: str, value: Any, kind: Any) -> Any:
    try:
        return convert(value, kind)
    except UsageError as error:
        raise FieldError(name, error) from None


def convert_fields(spec: Any) -> None:
    """Convert a frozen dataclass's fields in place. Call it first in `__post_init__`."""
    for name, kind in kinds(type(spec)).items():
        object.__setattr__(spec, name, convert_field(name, getattr(spec, name), kind))


def build(spec: type[T], parameters: Mapping[str, Any]) -> T:
    """Create a spec from the parameters that match its fields."""
    return spec(**{name: parameters[name] for name in kinds(spec) if name in parameters})


def from_settings(spec: type[T], settings: Mapping[str, Any]) -> T:
    """Create a spec from a table of a settings file, in which every key must name a field."""
    values = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    for key in values.keys() - kinds(spec):
        raise FieldError(key, f"there is no such setting. {suggest(key, kinds(spec))}")
    return spec(**values)
