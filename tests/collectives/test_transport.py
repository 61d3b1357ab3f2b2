"""NCCL's own log lines, and the groups and links of jobs that are too large to run here."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rackbook.collectives.measuring.measurement import import_logs
from rackbook.collectives.worker import benchmark
from rackbook.launch import links
from support import nccl_log, saturating

DIRECT = "INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA"
STAGED = "INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/1"
NO_GDR = "INFO Connected all rings, use ring PXN 0 GDR 0"


def nics(*kinds):
    ports = " ".join(f"[{n}]mlx5_{n}:1/{kind}" for n, kind in enumerate(kinds))
    return f"INFO NET/IB : Using {ports} [RO]; OOB eth0:192.0.2.1<0>"


@pytest.fixture
def alarms(tmp_path):
    """The warnings and problems of three nodes, of which the second prints `own`."""

    def find(own, others=(DIRECT,), gpu="NVIDIA H100 80GB HBM3"):
        lines = [
            f"7host{node}:10:11 [0] NCCL {message}\n"
            for node, messages in enumerate([others, own, others])
            for message in messages
        ]
        head, mark, table = nccl_log(saturating(380), ranks=24, nodes=3, gpu=gpu).partition("#   ")
        (tmp_path / "x.log").write_text("".join([head, *lines, mark, table]))
        findings = import_logs("x.log").findings
        return {it.code: it.subjects for it in findings if it.level != "info"}

    return find


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ([STAGED], [DIRECT]),
        ([DIRECT, STAGED], [DIRECT]),
        ([STAGED, NO_GDR], [DIRECT, NO_GDR]),
        (["INFO Using network IB", NO_GDR], ["INFO Using network IB"]),
        (["INFO NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"], [DIRECT]),
        ([DIRECT, "INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"], [DIRECT]),
    ],
)
def test_only_the_host_that_takes_a_detour_is_named(alarms, own, others):
    assert alarms(own, others) == {"transport-detour": ["7host1"]}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/Socket/0", "transport-sockets"),
        ("INFO NVLS multicast support is not available on dev 0", "nvls-unavailable"),
        ("INFO Init timings - ncclCommInitRank: rank 8 nranks 24 total 95.10 (a", "slow-start"),
        ("INFO NCCL_IB_TC set by environment to 7.", "settings-differ"),
        ("INFO 2 coll channels, 2 collnet channels, 0 nvls channels", "few-channels"),
        ("WARN NET/IB: Got completion from peer 192.0.2.2<1> with status=12", "network-error"),
        ("WARN NET/IB : mlx5_3:1 Got non-fatal async event: port error(10)", "network-error"),
        ("WARN Error while creating shared memory segment /dev/shm/nccl-a", "nccl-setup"),
        ("WARN MNNVL (cliqueSize 8) is available but not working on this system.", "nccl-setup"),
        ("WARN Mismatched NCCL version detected : rank 0 version 22705", "nccl-setup"),
        ("WARN Multiple Ranks are using the same GPU/Partition.", "nccl-setup"),
    ],
)
def test_a_line_that_reveals_a_fault_is_reported_with_its_host(alarms, line, code):
    healthy = [DIRECT, nics(*["IB"] * 8), "INFO NCCL_IB_TC set by environment to 106."]
    assert alarms(healthy, healthy) == {}
    assert alarms([*healthy, line], healthy) == {code: ["7host1"]}


@pytest.mark.parametrize("kinds", [["IB"] * 7, ["IB"] * 7 + ["RoCE"]])
def test_a_host_with_other_nics_is_named(alarms, kinds):
    found = alarms([DIRECT, nics(*kinds)], [DIRECT, nics(*["IB"] * 8)])
    assert found == {"nic-selection": ["7host1"]}


def test_nvls_is_not_expected_of_a_gpu_without_it(alarms):
    line = "INFO NVLS multicast support is not available on dev 0"
    assert alarms([DIRECT, line], gpu="NVIDIA A100-SXM4-80GB") == {}


@pytest.mark.parametrize(
    ("domains", "variables", "spanned", "gbit_s"),
    [
        ("aaaa", {}, 1, 7200),
        ("aabb", {}, 2, 1600),
        ("aaaa", {"NCCL_MNNVL_ENABLE": "0"}, 4, 1600),
        ([None] * 4, {}, 4, 1600),
    ],
)
def test_nodes_of_one_nvlink_domain_have_the_rate_of_nvlink(domains, variables, spanned, gbit_s):
    node = {"gpus": [{"name": "NVIDIA GB200"}] * 4, "gpus_on_bus": 4, "nvlink_gbit_s": [7200] * 4}
    node["links"] = [{"kind": "infiniband", "up": True, "gbit_s": 400}] * 4
    nodes = [node | {"nvlink_domain": domain} for domain in domains]
    environment = {"device": "cuda", "nodes": nodes, "ranks": [{}] * 16, "variables": variables}
    assert links.nvlink_domains(environment, "all") == spanned
    assert links.ring_gbit_s(environment, "all") == gbit_s
    assert links.ring_nics(environment, "all") == (4 if spanned > 1 else None)


class FakeRank:
    """One of 4,096 ranks. Its collectives return at once and move no data."""

    index, world_size, per_node, seed, device = 2051, 4096, 8, 0, torch.device("cpu")

    def __init__(self):
        self.samples = []

    def join(self):
        dist.init_process_group("fake", store=FakeStore(), world_size=4096, rank=self.index)

    def progress(self, *_):
        pass

    def record(self, **sample):
        self.samples.append(sample)


@pytest.mark.parametrize(
    ("groups", "members"),
    [("all", None), ("node", range(2048, 2056)), ("rail", range(3, 4096, 8))],
)
def test_the_worker_makes_one_split_on_thousands_of_ranks(monkeypatch, groups, members):
    splits, new_group = [], dist.new_group

    def recording(ranks, **options):
        splits.append(ranks)
        return new_group(ranks, **options)

    monkeypatch.setattr(dist, "new_group", recording)
    rank, collectives = FakeRank(), ["all_reduce", "reduce_scatter", "broadcast", "sendrecv"]
    try:
        benchmark.main(rank, collectives=collectives, sizes="100K", groups=groups, iterations=1)
    finally:
        dist.destroy_process_group()
    assert splits == ([list(members)] if members else [])
    assert [sample["collective"] for sample in rank.samples] == collectives
    size = len(members) if members else 4096
    assert {sample["ranks"] for sample in rank.samples} == {size}
    assert rank.samples[1]["bytes"] == 102_400 // size // 16 * 16 * size
    assert rank.samples[0]["wrong"] > 0  # the check notices that no data arrived
