"""scripts/setup.sh, with a stand-in for Python that notes what it is asked to install."""

import os
import re
import shutil
import subprocess

import pytest

from rackbook.qebc.installer import release_for
from support import ROOT

PYTHON = """#!/bin/sh
echo "$*" >>"$CALLS"
case "$*" in
    "-I -"*) [ -n "$HAS_RACKBOOK" ] ;;
    "-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    *"${FAILS:-nothing}"*) exit 1 ;;
esac
"""


@pytest.fixture
def run_all(tmp_path):
    """Runs ./run_all.sh in a new checkout, and gives its messages and its calls of Python."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("run_all.sh", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python3").write_text(PYTHON)
    (tmp_path / "python3").chmod(0o755)

    def run(**variables):
        (calls := tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}:{os.defpath}", "CALLS": calls, **variables}
        done = subprocess.run(["./run_all.sh"], env=env, capture_output=True, text=True)
        return done.stderr, calls.read_text()

    return run


def test_a_new_environment_gets_torchrec_and_the_model_server_once(run_all):
    _, calls = run_all()
    assert re.findall(r"-e (\S+)", calls) == [".", ".[qebc]", ".[serving]"]
    assert "-m rackbook install qebc" in calls
    assert "install" not in run_all()[1]


@pytest.mark.parametrize(("step", "extra"), [("install qebc", "qebc"), ("[serving]", "serving")])
def test_an_optional_part_that_fails_leaves_the_rest_usable_and_is_tried_again(
    run_all, step, extra
):
    messages, calls = run_all(FAILS=step)
    assert f"going on without it, which only the {extra} notebook needs" in messages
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
