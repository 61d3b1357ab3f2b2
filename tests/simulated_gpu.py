"""A stand-in for `torch.cuda` with a simulated clock: the host queues work, and one stream runs it.

It shows what a timer reports if CUDA behaves as documented. It does not show that a GPU agrees.
"""

import time

import torch

CUDA = torch.device("cuda:0")


class SimulatedGpu:
    """All times are in µs. The GPU runs at 2 GHz."""

    def __init__(self, monkeypatch):
        self.host = self.busy_until = 0
        monkeypatch.setattr(time, "perf_counter", lambda: self.host / 1e6)
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(self))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _: self.wait(self.busy_until))
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.launch(0, cycles / 2e3))

    def launch(self, host_us, device_us):
        self.host += host_us
        self.busy_until = max(self.busy_until, self.host) + device_us

    def wait(self, until):
        self.host = max(self.host, until)


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.at = max(self.gpu.busy_until, self.gpu.host)

    def query(self):
        return self.at <= self.gpu.host

    def synchronize(self):
        self.gpu.wait(self.at)

    def elapsed_time(self, end):
        assert end.query(), "CUDA refuses to time an event that has not happened"
        return (end.at - self.at) / 1e3
