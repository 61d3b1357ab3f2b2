"""Reading a 200 MB log that consists mostly of NCCL INFO lines, which also interrupt every row.

Target: under 5 s and 300 MB, including starting Python and importing pandas. The usual method,
grep and awk, is timed for comparison, although it loses every interrupted row.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from measuring import cost, interleaved

SIZES, BYTES = 30, 200_000_000


def write_log(path: Path) -> None:
    messages = "".join(
        f"9f3a{rank // 8}c:{1000 + rank}:{2000 + rank} [{rank % 8}] NCCL INFO AllReduce: opCount "
        f"{rank:x} sendbuff 0x7f3a00000000 count 1024 datatype 7 op 0 root 0 [nranks=16]\n"
        for rank in range(16)
    )
    with path.open("w") as log:
        log.write("# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1\n")
        log.write(f"#  size  count  type  redop  root{'  time  algbw  busbw #wrong' * 2}\n")
        for size in (8 << power for power in range(SIZES)):
            log.write(f"{size:12}  {size // 4:12}     float     sum      -1")
            for _ in range(2):
                log.write(messages * (BYTES // SIZES // 2 // len(messages) + 1))
                log.write(f"  {30 + size / 1e5:7.1f}  100.00  187.50       0")
            log.write("\n")
        log.write("# Avg bus bandwidth    : 187.5\n")


with tempfile.TemporaryDirectory() as folder:
    write_log(path := Path(folder, "large.log"))
    ours = f"import rackbook; assert len(rackbook.collectives.read_logs('{path}')) == {2 * SIZES}"
    shell = f"grep -v 'NCCL INFO' {path} | awk '$3 == \"float\" {{print $1, $8}}'"
    contenders = {
        "read_logs": partial(cost, [sys.executable, "-c", ours]),
        "grep and awk": partial(cost, ["sh", "-c", shell]),
    }
    print(f"{path.stat().st_size / 1e6:.0f} MB")
    results = interleaved(contenders, rounds=5)

seconds = {name: median(one.seconds for one in costs) for name, costs in results.items()}
peak_mb = max(one.peak_mb for one in results["read_logs"])
print(f"read_logs: {seconds['read_logs']:.2f} s, {peak_mb:.0f} MB")
print(f"grep and awk: {seconds['grep and awk']:.2f} s")
