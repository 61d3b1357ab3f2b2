"""`rackbook install qebc`. A stand-in for Python plays the machines that this one is not."""

import json
import re
import sys
from importlib.util import find_spec

import pandas as pd
import pytest
from click.testing import CliRunner

import rackbook
from rackbook.cli import load_commands
from rackbook.launch import torch_builds
from rackbook.qebc import Lookups, installer, measuring
from support import need

PYTHON = """
import json, pathlib, sys
machine = json.loads(pathlib.Path("machine.json").read_text())
with open("pip.log", "a+") as log:
    if sys.argv[1] == "-m":
        print(*sys.argv[3:], file=log)
        sys.exit(machine["offline"] and "torchrec" in str(sys.argv))  # it has the others
    log.seek(0)
    last = log.read().partition("--no-index")[2].rpartition("torchrec")[2]
build = "cpu" if "gpu-cpu==" in last else "cuda" if "gpu==" in last else machine["build"]
release = last.partition("==")[2].partition(".*")[0] or machine["release"]
packages = {"cpu": ["fbgemm-gpu-cpu", "torchrec"], "cuda": ["fbgemm-gpu", "torchrec"], "": []}
present = dict.fromkeys(packages[build], f"{release}.0")
chosen = build == "cuda" and (bool(last) or machine["chosen"])
works = build != "cuda" or machine["driver"]
fault = f"OSError: {machine['missing']}: cannot open shared object file" * (not works)
torch = machine["torch"], machine["cuda"]
print(json.dumps([*torch, machine["gpu"], present, chosen, build * works, fault]))
"""


@pytest.fixture
def install(tmp_path):
    """Gives the command's output, and what it asked of pip."""
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable} -S{PYTHON}")
    python.chmod(0o755)

    def run(*flags, status=0, **machine):
        usual = {"gpu": False, "driver": False, "offline": False, "build": ""}
        usual |= {"torch": "2.9.1+cu128", "cuda": "12.8", "release": "1.4", "chosen": False}
        usual |= {"missing": "libnvidia-ml.so.1"}
        (tmp_path / "machine.json").write_text(json.dumps(usual | machine))
        done = CliRunner().invoke(
            load_commands(), ["install", "qebc", f"--python={python}", *flags]
        )
        assert (done.exit_code, isinstance(done.exception, rackbook.Error)) == (status, status == 1)
        output = f"{done.output}{done.exception or ''}"
        return output, (tmp_path / "pip.log").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("torch", "release"), [("2.4.1", "0.8"), ("2.5.0a0+e000cf0.nv24", "1.0"), ("2.13.0+cpu", "1.8")]
)
def test_each_torch_gets_its_own_release(torch, release):
    assert installer.release_for(torch) == release


def test_without_a_gpu_the_cpu_build_is_installed_and_torch_cannot_be_replaced(install):
    output, (imported, _, builds) = install()
    assert " torch==2.9.1+cu128 " in imported
    assert re.fullmatch(r"install --no-deps .* torchrec==1.4.\* fbgemm-gpu-cpu==1.4.\*", builds)
    assert " 'torchrec==1.4.*' " in output


def test_with_a_gpu_the_cuda_build_replaces_the_cpu_one(install):
    _, calls = install(gpu=True, driver=True, build="cpu")
    assert calls[2] == "uninstall --yes fbgemm-gpu-cpu"
    assert calls[3].endswith(" fbgemm-gpu==1.4.*") and len(calls) == 4


def test_a_cuda_build_that_does_not_load_gives_way_to_the_cpu_one_and_says_so(install):
    output, calls = install(gpu=True)
    assert re.search("cuda build.*libnvidia-ml", output)
    assert calls[-2] == "uninstall --yes fbgemm-gpu" and "fbgemm-gpu-cpu==" in calls[-1]


@pytest.mark.parametrize(("choice", "release"), [("cuda13", "1.8"), ("cuda12", "1.5")])
def test_a_login_node_gets_the_cuda_build_for_each_torch_that_set_up_offers(
    install, choice, release
):
    torch = re.search(r"==([\d.]+)", torch_builds.BUILDS[choice])[1]
    output, calls = install("--build", "cuda", torch=torch, build="cpu")
    assert calls[-1].endswith(f" torchrec=={release}.* fbgemm-gpu=={release}.*")
    assert "not tested" in output and "--extra-index-url" not in output


def test_a_torch_from_pytorchs_index_gets_fbgemm_for_its_version_of_cuda(install):
    assert "https://download.pytorch.org/whl/cu128 " in install("--build", "cuda")[1][1]


def test_a_build_for_another_version_of_cuda_fails_on_a_login_node_too(install):
    assert "libcudart" in install("--build", "cuda", missing="libcudart.so.13", status=1)[0]


def test_a_torch_without_cuda_keeps_its_cpu_build(install):
    output, calls = install("--build", "cuda", cuda=None, build="cpu", status=1)
    assert ("RACKBOOK_TORCH" in output, calls) == (True, [])


@pytest.mark.parametrize(
    ("machine", "installed"),
    [
        ({"chosen": True}, []),
        ({"chosen": True, "release": "1.8"}, ["fbgemm-gpu==1.4.*"]),
        ({"chosen": False}, ["fbgemm-gpu-cpu==1.4.*"]),  # as after `pip install torchrec`
    ],
)
def test_without_a_driver_auto_keeps_a_cuda_build_that_was_chosen(install, machine, installed):
    _, calls = install(build="cuda", **machine)
    assert [call.split()[-1] for call in calls[-1:]] == installed


def test_a_dry_run_shows_the_commands_and_runs_none(install):
    output, calls = install("--dry-run", "--build", "cuda")
    assert ("'fbgemm-gpu==1.4.*'" in output, calls) == (True, [])


def test_with_no_network_the_build_that_is_there_stays(install):
    output, calls = install(offline=True, gpu=True, driver=True, build="cpu")
    assert re.search("cuda build.*pip failed", output) and "cpu build" in output
    assert not any("uninstall" in call for call in calls)


def test_where_no_build_works_the_command_fails(install):
    assert "no working TorchRec was installed" in install(status=1, offline=True)[0]


def test_a_torchrec_that_works_is_left_alone(cli):
    need(find_spec("torchrec"), "TorchRec is not installed")
    output = cli("install", "qebc", "--dry-run", env={"CUDA_VISIBLE_DEVICES": ""}).finish(0).output
    assert "TorchRec already works" in output


@pytest.mark.parametrize("absent", [False, True])
def test_on_gpus_the_finding_names_the_command_for_the_cuda_build(monkeypatch, absent):
    node = {"kind": "node", "device": "cpu", "torchrec": "1.8", "fbgemm": "1.8"}
    row = {"kind": "absent", "reason": "none"} if absent else node | {"cores": 1, "cache_bytes": 1}
    monkeypatch.setattr(measuring, "_launch", lambda *_: pd.DataFrame([row | {"host": "a"}]))
    run = rackbook.start("qebc", device="cuda")
    run.environment["device"] = "cuda"
    with pytest.raises(rackbook.Error, match="`rackbook install qebc --build cuda`"):
        measuring.measure(Lookups(), run)
