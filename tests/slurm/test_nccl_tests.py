"""engine=nccl-tests under real Slurm and Open MPI. The binaries need GPUs, so a stand-in checks
its arguments and replays a real log."""

import json
import os
import shutil
import sys

import pytest

import rackbook
from rackbook.collectives import read_logs
from rackbook.collectives.measuring.binaries import split_variables
from support import TWO_NODES, need

pytestmark = pytest.mark.slurm

STAND_IN = """#!{python} -IS
import getopt, json, os, sys

# The short options of nccl-tests' src/common.cu that take a value.
options, rest = getopt.getopt(sys.argv[1:], "t:g:b:e:i:f:n:m:w:N:p:c:o:d:r:z:y:T:G:C:a:")
assert not rest
rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"]
seen = {{k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "OMPI_", "PMI"))}}
with open("{folder}/rank-" + rank, "w") as file:
    json.dump({{"options": dict(options), "env": seen, "host": os.uname().nodename}}, file)
lines = open("{log}").readlines()
if os.environ.get("NCCL_WITHOUT_MPI"):
    sys.stdout.writelines(line for line in lines if "Rank" not in line or "Rank  0" in line)
elif rank == "0":
    sys.stdout.writelines(lines[: int(os.environ.get("NCCL_LINES", 999))])
    sys.exit("NCCL_LINES" in os.environ)
"""


@pytest.fixture
def log(real_logs):
    return real_logs / "gh200_2nodes_slingshot_healthy.log"


@pytest.fixture
def run(tmp_path, cluster, log):
    need(shutil.which("mpirun"), "Open MPI is not installed")
    binary = tmp_path / "nccl tests" / "all_reduce_perf"
    binary.parent.mkdir()
    binary.write_text(STAND_IN.format(python=sys.executable, folder=tmp_path, log=log))
    binary.chmod(0o755)

    def start(*values):
        values += ("engine=nccl-tests", f"nccl_tests={binary.parent}", "collectives=all_reduce")
        values += ("launches=1", "min_bytes=8", "max_bytes=128M", "dtype=fp16")
        root = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1")
        return cluster.cli(
            *("run", "collectives", "--slurm", *TWO_NODES, "--gpus-per-node", "4"),
            *("--wait", "--out", "o", *(word for value in values for word in ("-p", value))),
            env=root | {"OMPI_MCA_btl": "self,tcp", "NCCL_IB_TC": "106", "PATH": os.defpath},
        )

    return start


@pytest.mark.parametrize(
    ("mpi", "evidence"), [("pmi2", "PMI_FD"), ("mpirun", "OMPI_COMM_WORLD_RANK")]
)
def test_the_binaries_run_on_every_gpu_and_give_the_same_tables(tmp_path, run, log, mpi, evidence):
    run(f"mpi={mpi}", "NCCL_ALGO=Ring").finish(0)
    ranks = [json.loads((tmp_path / f"rank-{rank}").read_text()) for rank in range(8)]
    assert [rank["host"] for rank in ranks] == ["node1"] * 4 + ["node2"] * 4
    asked = {"-b": "8", "-e": "134217728", "-f": "2", "-g": "1", "-d": "half", "-c": "1", "-a": "3"}
    passed = {"NCCL_ALGO": "Ring", "NCCL_IB_TC": "106", "OMPI_MCA_btl": "self,tcp"}
    for rank in ranks:
        assert rank["options"].items() >= asked.items()
        assert rank["env"].items() >= passed.items()
        assert evidence in rank["env"]
    result = rackbook.load(tmp_path / "o/collectives")
    right = list(read_logs(log)["busbw_gb_s"])
    assert list(result.tables["summary"]["busbw_gb_s"]) == right
    assert list(read_logs(result.folder.logs / "all_reduce-0.log")["busbw_gb_s"]) == right


def test_a_build_without_mpi_is_refused(tmp_path, run):
    assert "MPI=1" in run("mpi=pmi2", "NCCL_WITHOUT_MPI=1").finish(1).output
    assert "summary" not in rackbook.load(tmp_path / "o/collectives").tables


def test_a_binary_that_dies_keeps_its_sizes(tmp_path, run):
    assert "exited with status 1" in run("mpi=pmi2", "NCCL_LINES=21").finish(1).output
    summary = rackbook.load(tmp_path / "o/collectives").tables["summary"]
    assert (summary["bytes"].nunique(), summary["complete"].any()) == (5, False)


def test_groups_become_the_split_that_nccl_tests_reads():
    assert split_variables("rail", 8) == {"NCCL_TESTS_SPLIT_MASK": "0x7"}
    mask = int(split_variables("node", 8)["NCCL_TESTS_SPLIT_MASK"], 16)
    assert [rank & mask for rank in (0, 7, 8, 15, 16)] == [0, 0, 8, 8, 16]
    assert split_variables("rail", 6) == {"NCCL_TESTS_SPLIT": "MOD 6"}
