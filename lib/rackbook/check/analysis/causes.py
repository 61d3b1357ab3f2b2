"""The kinds of fault, and the finding codes that are symptoms of each."""

from typing import NamedTuple


class Cause(NamedTuple):
    of_node: str  # follows the node's name
    of_cluster: str
    remedy: str  # for findings that give none
    codes: str  # a code also covers those that start with it


# If a node has several, the first explains the later ones. A slow CPU also slows its network.
CAUSES = {
    "down": Cause(
        "stopped working during the check",
        "some jobs or pairs of nodes do not finish",
        "Check its power, its network, its kernel log and the scheduler's daemon.",
        "launch-failed failed- run-died",
    ),
    "gpu": Cause(
        "has a faulty or missing GPU",
        "GPUs are faulty or missing",
        "Reset the GPU, and replace it if the fault returns.",
        "gpu-",
    ),
    "wrong": Cause(
        "computes wrong values",
        "results are wrong",
        "Do not train on these nodes. Test halves of them until the source is found.",
        "wrong- results-differ replicas-differ loss-",
    ),
    "compute": Cause(
        "computes slowly",
        "compute is slow",
        "Check the power limit, the cooling and other processes.",
        "slow-device slow-rank",
    ),
    "network": Cause(
        "has a slow or faulty network link",
        "the network is slow",
        "Check the NICs, cables and switch ports.",
        "slow- slower- below- all- collapse test-failed port- nvlink- network- transport- nccl-",
    ),
    "setup": Cause(
        "is set up differently from the other nodes",
        "the nodes are not set up alike",
        "Give all nodes the same hardware, driver and libraries.",
        "node-differs",
    ),
    "storage": Cause(
        "cannot use its storage", "storage fails", "Check the folder's mount.", "storage-"
    ),
    "rule": Cause(
        "misses a rule of the site",
        "a rule of the site is not met",
        "Repair any other fault first, and measure again.",
        "expectation-",
    ),
    "other": Cause("has a problem", "a stage found a problem", "See the report of that stage.", ""),
}


def cause_of(code: str) -> str:
    matching = (name for name, it in CAUSES.items() if code.startswith(tuple(it.codes.split())))
    return next(matching, "other")
