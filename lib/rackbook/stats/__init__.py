"""Statistics over launches. Iterations within a process are correlated, and launches are not."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.stats.comparison import compare

__all__, __getattr__, __dir__ = exports(__name__)
