"""The code for GPU nodes, against stand-ins for nvidia-smi, libnccl and `torch.cuda`.

These show what rackbook asks for and in which order. They do not show that a GPU agrees.
"""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import rackbook
from rackbook.errors import Error
from rackbook.launch import torch_builds
from rackbook.launch.rank import hardware
from rackbook.launch.rank.timing import time_calls
from rackbook.suite import doctor
from support import need

DOMAIN = "3f2a9c1e-0000-4000-8000-00000000beef"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(driver="570.86.10", fabric="[N/A], [N/A]"):
        answers = f'*driver_version*) echo "{driver}" ;; *fabric*) echo "{fabric}" ;;'
        (tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\nfor gpu in 0 1; do case "$1" in {answers} esac; done'
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    return install


def worker(rank):
    import resource

    rank.record(open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def test_cards_that_do_not_respond_stop_the_run_unless_cpus_were_asked_for(nvidia_smi):
    nvidia_smi()
    run = rackbook.start("own", launches=1)
    with pytest.raises(Error, match=r"0 of 2 GPUs.*RACKBOOK_TORCH=cuda12.*torch===2\.10\.0"):
        run.launch(worker)
    result = rackbook.load(run.folder)
    assert (result.status, list(result.tables)) == ("failed", [])
    assert len(rackbook.start("own", launches=1, device="cpu").launch(worker)) == 2


def test_doctor_names_the_torch_for_the_driver(nvidia_smi):
    nvidia_smi()
    (broken,) = (check for check in doctor._node() if check.state == "broken")
    assert "RACKBOOK_TORCH=cuda12" in broken.text


@pytest.mark.parametrize(
    ("built_for", "vendor", "driver", "remedy"),
    [
        ("13.0", "nvidia", "580.65.06", None),
        ("12.8", "nvidia", "535.104.05", None),
        ("13.0", "nvidia", None, None),
        ("7.2.5", "amd", "6.12", None),
        ("13.0", "nvidia", "575.57.08", "RACKBOOK_TORCH=cuda12"),
        (None, "nvidia", "590.44", "RACKBOOK_TORCH=cuda13"),
        ("7.2.5", "nvidia", "590.44", "RACKBOOK_TORCH=cuda13"),
        ("13.0", "amd", "6.12", "RACKBOOK_TORCH=rocm"),
        ("12.8", "nvidia", "470.82", "Update the driver"),
    ],
)
def test_the_driver_is_compared_with_the_build_of_torch(built_for, vendor, driver, remedy):
    advice = torch_builds.mismatch("2.13.0", built_for, vendor, driver)
    assert remedy in advice if remedy else advice is None


@pytest.mark.parametrize(
    ("fabric", "domain"),
    [
        (f"{DOMAIN}, 7", f"{DOMAIN}.7"),
        ("00000000-0000-0000-0000-000000000000, 0", None),
        ("[N/A], [N/A]", None),
    ],
)
def test_the_nvlink_domain_is_read_from_nvidia_smi(nvidia_smi, fabric, domain):
    nvidia_smi(fabric=fabric)
    assert hardware.nvlink_domain() == domain


def test_the_nccl_that_was_loaded_is_recorded_with_the_variable_that_chose_it(tmp_path):
    need(shutil.which("cc"), "there is no C compiler")
    source = "int ncclGetVersion(int *version) { *version = 22809; return 0; }"
    library = tmp_path / "libnccl.so.2"
    subprocess.run(["cc", "-shared", "-xc", "-o", library, "-"], input=source.encode(), check=True)
    (tmp_path / "rackbook.toml").write_text(
        f'prefix = "env LD_PRELOAD={library}"\npython = "{sys.executable}"'
    )
    run = rackbook.start("own", launches=1, device="cpu")
    run.launch(worker)
    assert run.environment["versions"]["nccl"] == "2.28.9"
    assert run.environment["variables"]["LD_PRELOAD"] == str(library)


def test_ranks_raise_a_low_limit_on_open_files(tmp_path):
    (tmp_path / "rackbook.toml").write_text(
        f"""prefix = ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "-"]\npython = "{sys.executable}" """
    )
    samples = rackbook.start("own", launches=1, device="cpu").launch(worker)
    assert set(samples["open_files"]) == {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}


def test_a_prefix_that_clears_the_environment_is_refused(tmp_path):
    (tmp_path / "rackbook.toml").write_text(f'prefix = "env -i"\npython = "{sys.executable}"')
    with pytest.raises(Error, match="clears the environment"):
        rackbook.start("own", launches=1, device="cpu").launch(worker)


def test_nccl_settings_on_gloo_are_said_to_have_no_effect():
    run = rackbook.start("own", launches=1, device="cpu", env="NCCL_ALGO=Ring,OMP_NUM_THREADS=1")
    run.launch(worker)
    findings = rackbook.load(run.folder).findings
    assert [found.subjects for found in findings if found.code == "no-effect"] == [["NCCL_ALGO"]]


class Stream:
    """Records what is put on a CUDA stream. Each kernel takes 2 ms of the device's time."""

    def __init__(self):
        self.log, self.kernels, self.captured = [], 0, None

    def kernel(self):
        if self.captured is None:
            self.log.append("kernel")
            self.kernels += 1
        else:
            self.captured.size += 1

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: self.log.append("wait"))

        def record():
            self.log.append("record")
            event.at = self.kernels

        def elapsed_time(end):
            assert enable_timing and self.log[-1] == "wait"
            return 2.0 * (end.at - event.at)

        event.record, event.elapsed_time = record, elapsed_time
        return event

    def graph(self):
        graph = SimpleNamespace(size=0, replay=lambda: [self.kernel() for _ in range(graph.size)])
        return graph

    @contextmanager
    def capture(self, graph, capture_error_mode):
        self.captured = graph
        yield
        self.captured = None


@pytest.mark.parametrize("graph", [False, True])
def test_cuda_events_enclose_the_calls_and_nothing_waits_between_them(monkeypatch, graph):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", stream.graph)
    monkeypatch.setattr(torch.cuda, "graph", stream.capture)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: stream.log.append("drain"))
    timing = time_calls([stream.kernel] * 20, torch.device("cuda:0"), graph=graph)
    upload = ["kernel"] * 20 * graph
    assert stream.log == [*upload, "drain", "record", *["kernel"] * 20, "record", "wait"]
    assert timing.time_us == 2000
