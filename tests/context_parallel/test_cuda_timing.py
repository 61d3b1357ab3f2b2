"""The timing and placement code for GPUs, on simulated ones."""

from types import SimpleNamespace

import pytest
import torch

from rackbook.context_parallel import measuring, plan
from rackbook.context_parallel.worker import main as worker
from simulated_gpu import CUDA, SimulatedGpu


@pytest.mark.parametrize(
    ("host_us", "device_us", "time_us", "launch_bound"),
    [(50, 2_000, 2_005, False), (300, 20, 302, True)],
)
def test_a_step_is_timed_on_the_device_and_marked_if_the_host_limits_it(
    monkeypatch, host_us, device_us, time_us, launch_bound
):
    from rackbook.context_parallel.worker.benchmark import _time

    gpu = SimulatedGpu(monkeypatch)
    gpu.launch(0, 99_000)  # the gather may still be running
    sample = _time(lambda: gpu.launch(host_us, device_us), CUDA)
    assert sample == {"time_us": pytest.approx(time_us), "launch_bound": launch_bound}


def test_small_blocks_and_too_little_gpu_memory_are_reasons_not_to_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 << 30, 80 << 30))
    monkeypatch.setattr(worker, "find_spec", lambda _: True)
    monkeypatch.setenv("CC", "python3")  # any program that has a version
    rank = SimpleNamespace(host="node1", device=CUDA)
    full, huge = worker.Shape(16, 16, 64, "bfloat16"), worker.Shape(1024, 16, 64, "bfloat16")
    assert worker.reason_to_skip(rank, plan([8192], 4), full, None) is None
    assert "block=128" in worker.reason_to_skip(rank, plan([8192], 4, 64), full, None)
    assert "`batch_size`" in worker.reason_to_skip(rank, plan([8192], 4), huge, None)


@pytest.mark.parametrize(
    ("device", "nodes", "capacity", "ranks", "per_node"),
    [
        ("cuda", 4, 8, 4, 4),
        ("cuda", 4, 8, 16, 8),
        ("cuda", 1024, 8, 8, 8),
        ("cuda", 2, 8, 12, 8),
        ("cuda", 2, 8, 64, 8),
        ("cuda", 1, 6, 8, 4),
        ("cpu", 3, 64, 8, 8),
        ("cpu", 1, 1, 4, 2),
    ],
)
def test_the_ranks_fill_a_node_before_they_use_the_next(device, nodes, capacity, ranks, per_node):
    cluster = SimpleNamespace(device=device, nodes=[{}] * nodes, per_node=capacity)
    cluster.job = SimpleNamespace(ranks_per_node=None)
    cluster.launcher = SimpleNamespace(cpus_per_node=capacity)
    measuring._fit_ranks(cluster, ranks)
    assert cluster.per_node == per_node
