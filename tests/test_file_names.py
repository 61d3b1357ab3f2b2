"""A file name that is not UTF-8 reads like any other."""

import os
from pathlib import Path

import pytest

import rackbook
from nsight.simulated import Job
from rackbook import node_health, nsight
from rackbook.inputs.paths import as_pattern, find_files
from rackbook.serving import Sweep
from rackbook.serving.readers.results import import_results
from support import SHARED, nccl_log, need, saturating

LATIN_1, SHOWN = os.fsdecode(b"caf\xe9"), r"caf\xe9"


def test_a_log_that_is_named_on_the_command_line_beside_a_damaged_one(cli):
    Path(f"{LATIN_1}.log").write_text(nccl_log(saturating(400)))
    Path("more").mkdir()
    Path(f"more/{LATIN_1}.txt").write_text("no log")
    logs = ["-p", f"logs={LATIN_1}.log", "-p", "logs=more"]
    cli("run", "collectives", *logs, "--out", "o").finish(0)
    result = rackbook.load("o/collectives")
    assert set(result.tables["summary"]["source"]) == {f"{SHOWN}.log"}
    assert "not-a-log" in [finding.code for finding in result.findings]


def test_the_pattern_of_such_a_name_matches_no_ordinary_name():
    for name in (f"{LATIN_1}[1]", "cafe[1]", f"{LATIN_1}1"):
        Path(name).touch()
    assert find_files(as_pattern(f"{LATIN_1}[1]").encode().decode()) == [Path(f"{LATIN_1}[1]")]


def test_a_capture(tmp_path):
    Job(ranks=1).write(tmp_path / "captures").rename(LATIN_1)
    profile = nsight.read(LATIN_1)
    assert profile.ranks["source"].str.startswith(SHOWN).all()
    assert len(profile.events())


@pytest.mark.parametrize("topic", ["serving", "node_health"])
def test_results_that_are_named_after_their_file(topic):
    if topic == "serving":
        need((source := SHARED / "data/misread/vllm_ramp_up.json").exists(), "no shared data")
        Path(f"{LATIN_1}.json").symlink_to(source)
        names = import_results(Sweep(results=f"{LATIN_1}.json"))[0]["deployment"]
    else:
        Path(f"{LATIN_1}.log").write_text("[ 1.000000] NVRM: loading NVIDIA UNIX Kernel Module\n")
        names = node_health.read_files(f"{LATIN_1}.log").hosts
    assert set(names) == {SHOWN}
