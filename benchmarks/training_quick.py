"""The training notebook with its defaults, from the command to the report.

Target: under 40 s on two cores.
"""

import os
import tempfile

from measuring import RACKBOOK, cost

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
with tempfile.TemporaryDirectory() as folder:
    seconds = [cost([*RACKBOOK, "run", "training"], cwd=folder).seconds for _ in range(3)]
print("on two cores:", ", ".join(f"{value:.1f} s" for value in sorted(seconds)))
