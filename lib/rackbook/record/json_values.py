"""Converting Python values to those that JSON can hold."""

import json
from collections.abc import MappingView, Set
from typing import Any

from rackbook.inputs.paths import natural


def plain(value: Any) -> Any:
    """Convert a value to JSON types. Sequences and sets become lists, and other objects text."""
    return json.loads(json.dumps(value, default=_to_json, skipkeys=True), parse_constant=str)


def _to_json(value: Any) -> Any:
    if isinstance(value, range | MappingView):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, Set):
        return sorted(value, key=natural)
    return value.tolist() if hasattr(value, "tolist") else str(value)
