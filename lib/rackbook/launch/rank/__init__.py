"""The code that runs on a rank. It needs only Python 3.10 and what the worker imports."""

from rackbook.launch.rank.runtime import Rank as Rank
