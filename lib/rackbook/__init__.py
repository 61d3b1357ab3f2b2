"""Notebooks that benchmark machine-learning clusters, and the library that they share.

`start` begins a run in a notebook. `load` opens the results of an earlier run, and `load_metrics`
those of many runs. Each topic has its own package, such as `rackbook.collectives`.
`rackbook.report` formats tables and plots.
"""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.errors import Error
    from rackbook.inputs.values import Files, Size
    from rackbook.record.collection import load_metrics
    from rackbook.record.findings import Finding
    from rackbook.record.result import load
    from rackbook.run import start

__all__, __getattr__, __dir__ = exports(__name__)
