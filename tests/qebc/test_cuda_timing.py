"""The timing code for GPUs, on a simulated one."""

from types import SimpleNamespace

import pytest
import torch

from rackbook.qebc.worker import timing
from simulated_gpu import CUDA, SimulatedGpu

LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"
TRAFFIC = SimpleNamespace(request=lambda shape, cached=False: cached)


def module_on_gpu(monkeypatch, launch_us):
    """100 µs of Python and one launch, then 10 µs of arithmetic and 30 µs of memory access."""
    gpu = SimulatedGpu(monkeypatch)

    def lookup(cached):
        gpu.launch(launch_us, 10 if cached else 40)

    def module(request):
        gpu.host += 100
        getattr(torch.ops.fbgemm, LOOKUP)(request)

    monkeypatch.setattr(torch.ops.fbgemm, LOOKUP, lookup)
    return gpu, module


def test_a_latency_includes_its_own_kernel_and_no_earlier_work(monkeypatch):
    gpu, module = module_on_gpu(monkeypatch, 60)
    gpu.launch(0, 5_000)
    assert timing.latency_us(module, False, timing.clock(CUDA)) == pytest.approx(200)


def test_launching_a_kernel_is_not_counted_as_its_arithmetic(monkeypatch):
    _, module = module_on_gpu(monkeypatch, 60)
    shares = timing.shares(module, TRAFFIC, None, CUDA)
    assert shares == pytest.approx({"python_share": 160 / 200, "memory_share": 30 / 200})


def test_no_split_is_given_if_the_launch_cannot_be_kept_out_of_it(monkeypatch):
    _, module = module_on_gpu(monkeypatch, 50_000)
    assert timing.shares(module, TRAFFIC, None, CUDA) == {}
