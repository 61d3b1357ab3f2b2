import os
import sys

import pytest

from rackbook.launch import processes
from rackbook.launch.watch import RankError, RankState, Watch
from rackbook.record.folder import Folder

# As srun forwards them: late and out of order, from two nodes whose clocks are an hour apart.
RELAY = """
import os, sys, time
from rackbook.launch.rank.protocol import encode
def event(rank, **fields):
    return b"".join(encode(rank, {**fields, "at": time.monotonic() + rank * float(sys.argv[1])}))
first = event(1, kind="error", message="out of memory")
time.sleep(1)
second = event(0, kind="error", message="lost my peer")
for _ in range(20):
    os.write(1, event(0, kind="alive") + event(1, kind="alive"))
    time.sleep(0.01)
os.write(1, second + first)
"""


@pytest.mark.parametrize("skew", [3600, -3600])
def test_the_rank_that_failed_first_is_named_whichever_is_heard_first(tmp_path, skew):
    ranks = [RankState(0, "a"), RankState(1, "b")]
    watch = Watch(ranks, Folder(tmp_path), 240, print, print, lambda _: ())
    relay = processes.spawn([sys.executable, "-c", RELAY, str(skew)], dict(os.environ))
    with pytest.raises(RankError, match="rank 1 on b failed during start-up: out of memory"):
        watch.follow({relay: None})
