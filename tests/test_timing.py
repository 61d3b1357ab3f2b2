import time

import torch

from rackbook.launch.rank.timing import time_calls


def test_the_time_is_the_mean_of_the_calls_and_waiting_is_no_launch_cost(monkeypatch):
    clock = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(time, "thread_time", lambda: clock["cpu"])

    def call():
        clock["wall"] += 2**-10
        clock["cpu"] += 2**-14

    assert time_calls([call] * 8, torch.device("cpu")) == (1e6 / 2**10, 1e6 / 2**14)
