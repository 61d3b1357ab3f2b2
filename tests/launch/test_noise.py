import os
import subprocess
import sys

from rackbook.launch import noise
from rackbook.launch.rank.meter import Meter

NODE = {"host": "n1", "cores": 4}


def codes(*ranks):
    quiet = {"host": "n1", "cpus": "0-3", "cores": 4, "gpu": {"index": 3}, "throttled": []}
    quiet |= {"wall_s": 10, "busy_s": 20, "own_s": 20 / len(ranks), "governor": "performance"}
    return [found.code for found in noise.causes([NODE], [quiet | rank for rank in ranks])]


def test_each_cause_is_named_and_the_ranks_own_work_is_none():
    assert codes({}, {}) == []
    assert (
        codes({"cpus": "0-1", "cores": 2, "own_s": 20}, {"cpus": "2-3", "cores": 2, "own_s": 20})
        == []
    )
    assert codes(*[{}] * 5) == ["noise-few-cores"]
    assert codes({"busy_s": 35}, {"busy_s": 35}) == ["noise-other-load"]
    assert codes({"governor": "powersave"}) == ["noise-cpu-frequency"]
    assert codes({"throttled": ["heat"]}) == ["noise-gpu-throttled"]


def test_the_meter_sees_another_process_at_work():
    meter = Meter()
    code = "import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        seen = meter.read(None)
        other.kill()
    assert seen["busy_s"] - seen["own_s"] > 0.3


def test_an_idle_gpu_is_not_throttled_and_a_hot_one_is(tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text('#!/bin/sh\n[ "$1" = --id=GPU-ab ] && echo 0x0000000000000061 || echo 0x01\n')
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert [Meter().read(gpu)["throttled"] for gpu in ("ab", "cd")] == [["heat"], []]
