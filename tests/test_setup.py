"""scripts/setup.sh, with a stand-in for Python that notes what it is asked to install."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rackbook.cli import load_commands
from rackbook.launch.torch_builds import BUILDS
from rackbook.qebc.installer import release_for
from support import ROOT

PYTHON = """#!/bin/sh
echo "$*" >>"$CALLS"
case "$*" in
    "-I -"*) [ -n "$HAS_RACKBOOK" ] ;;
    "-I "*torch_builds.py*) exec "$REAL_PYTHON" "$@" ;;
    *--list-extras*) for extra in $EXTRAS; do echo "extra $extra"; done ;;
    "-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    *"${FAILS:-nothing}"*) exit 1 ;;
esac
"""


@pytest.fixture
def run_all(tmp_path):
    """Runs ./run_all.sh in a new checkout, and gives its messages and its calls of Python."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    builds = "lib/rackbook/launch/torch_builds.py"
    (tmp_path / builds).parent.mkdir(parents=True)
    for name in ("run_all.sh", "pyproject.toml", "requirements.lock", builds):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "python3").write_text(PYTHON)
    (tmp_path / "python3").chmod(0o755)

    def run(**variables):
        (calls := tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}:{os.defpath}", "CALLS": calls, "REAL_PYTHON": sys.executable}
        env |= {"EXTRAS": "qebc serving", **variables}
        done = subprocess.run(["./run_all.sh"], env=env, capture_output=True, text=True)
        return done.stderr, calls.read_text()

    return run


def test_an_extra_is_installed_once_and_only_when_a_notebook_needs_it(run_all):
    assert re.findall(r"-e (\S+)", run_all(EXTRAS="")[1]) == ["."]
    _, calls = run_all()
    assert re.findall(r"-e (\S+)", calls) == [".[qebc]", ".[serving]"]
    assert "-m rackbook install qebc" in calls
    assert "install" not in run_all()[1]


@pytest.mark.parametrize(
    ("arguments", "extras"),
    [
        (["all"], ["qebc", "serving"]),
        (["collectives", "nsight"], []),
        (["serving", "-p", "url=http://localhost:1/v1"], []),
        (["all", "--dry-run"], []),
    ],
)
def test_the_extras_that_a_command_needs(arguments, extras):
    output = CliRunner().invoke(load_commands(), ["run", "--list-extras", *arguments]).output
    assert output.splitlines() == [f"extra {extra}" for extra in extras]


@pytest.mark.parametrize("build", BUILDS)
def test_the_chosen_torch_replaces_the_locked_one_and_stays(tmp_path, run_all, build):
    run_all()
    _, calls = run_all(RACKBOOK_TORCH=build.upper())
    assert f"pip install --quiet {BUILDS[build]}\n" in calls
    assert "-m rackbook install qebc" in calls
    (pins,) = set(re.findall(r"install -c (\S+)", calls))
    assert not re.search("^torch==", (tmp_path / pins).read_text(), re.M)
    assert "install" not in run_all()[1] + run_all(RACKBOOK_TORCH=build)[1]


@pytest.mark.parametrize(("driver", "builds"), [("570.86.10", ["cuda12"]), ("580.65.06", [])])
def test_a_new_environment_gets_a_torch_that_the_driver_can_run(tmp_path, run_all, driver, builds):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}; echo {driver}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert re.findall("--quiet (.+)", run_all()[1]) == [BUILDS[build] for build in builds]


@pytest.mark.parametrize("variables", [{}, {"RACKBOOK_TORCH": "cpu", "HAS_RACKBOOK": "yes"}])
def test_a_choice_of_torch_that_cannot_be_followed_stops_set_up(run_all, variables):
    messages, calls = run_all(**{"RACKBOOK_TORCH": "cuda11"} | variables)
    assert "RACKBOOK_TORCH" in messages
    assert ("install" in calls, "rackbook run" in calls) == (False, False)


def test_the_cuda_13_build_is_the_locked_one():
    assert BUILDS["cuda13"].replace("===", "==") in (ROOT / "requirements.lock").read_text().split()


@pytest.mark.parametrize(("step", "extra"), [("install qebc", "qebc"), ("[serving]", "serving")])
def test_an_optional_part_that_fails_leaves_the_rest_usable_and_is_tried_again(
    run_all, step, extra
):
    messages, calls = run_all(FAILS=step)
    assert f"continuing without it, which only the {extra} notebook needs" in messages
    assert calls.endswith("-m rackbook run\n")
    assert re.findall(r"-e (\S+)", run_all()[1]) == [f".[{extra}]"]


def test_nothing_runs_where_rackbook_itself_cannot_be_installed(run_all):
    messages, calls = run_all(FAILS="pip install")
    assert ("needs a package index" in messages, "rackbook run" in calls) == (True, False)


def test_nothing_is_installed_into_a_users_own_environment(run_all):
    _, calls = run_all(HAS_RACKBOOK="yes")
    assert ("install" in calls, calls.endswith("-m rackbook run\n")) == (False, True)


def test_conda_gets_the_torchrec_and_fbgemm_that_match_the_locked_torch():
    torch = re.search(r"^torch==(\S+)", (ROOT / "requirements.lock").read_text(), re.M)[1]
    assert f"torchrec=={release_for(torch)}.*" in (ROOT / "environment.yml").read_text()
    stand_in = (ROOT / "scripts/fbgemm-gpu/pyproject.toml").read_text()
    assert f"fbgemm-gpu-cpu=={release_for(torch)}.*" in stand_in
