"""When did it change? This reads only `metrics` and `result.json`, so it serves every notebook."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.history.analysis import find_changes
    from rackbook.history.findings import answer, explain
    from rackbook.history.readers import read_history
    from rackbook.history.spec import Period

__all__, __getattr__, __dir__ = exports(__name__)
