import json
import shutil
from pathlib import Path

import pytest

import rackbook
from rackbook.errors import Error, UsageError
from rackbook.record.findings import Finding, at_most
from rackbook.record.folder import Folder, whole
from rackbook.record.result import FORMAT, load_all
from rackbook.serving import Sweep
from rackbook.serving.readers.results import import_results

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMATS / str(FORMAT), tmp_path / "moved")) / "collectives"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_folder_of_every_format_opens_whole(version, tmp_path, cli):
    shutil.copytree(FORMATS / str(version), tmp_path / "moved")
    result = rackbook.load(tmp_path / "moved" / "collectives")
    assert (result.status, result.parameters["max_bytes"]) == ("passed", 4096)
    assert result.environment["device"] == "cpu"
    assert "cpu" in [finding.code for finding in result.findings]
    lengths = {name: len(table) for name, table in result.tables.items()}
    assert lengths == {"launches": 6, "metrics": 16, "samples": 12, "summary": 3}
    assert "collectives: passed" in cli("status", "moved").finish(0).output
    assert "latency (µs)" in (tmp_path / "moved" / "index.html").read_text()


def test_a_newer_format_is_refused_by_name(folder):
    (folder / "result.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UsageError, match=f"has format {FORMAT + 1}.*Upgrade"):
        rackbook.load(folder)


@pytest.mark.parametrize("name", ["result.json", "tables/summary.parquet"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        rackbook.load(folder).tables["summary"]


def test_opening_the_run_instead_of_its_notebook_says_which_to_open(folder):
    with pytest.raises(UsageError, match=r"Open one of its notebooks: .*collectives"):
        rackbook.load(folder.parent)


def test_a_file_is_written_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out" / "a.txt"
    with whole(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(Error, match="no space left"), whole(path) as temporary:
        temporary.write_text("half")
        raise OSError(28, "full")
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("a.txt", "old")]


def test_earlier_attempts_are_moved_aside(folder):
    for _ in range(2):
        Folder(folder).create()
        (folder / "result.json").touch()
    assert rackbook.load(f"{folder}.attempt-1").status == "passed"
    assert Path(f"{folder}.attempt-2").is_dir()


def test_an_attempt_that_moves_aside_after_it_was_listed_is_not_taken_for_damage(folder):
    listed = [Folder(folder)]
    assert [result.status for result in load_all(listed)] == ["passed"]
    Folder(folder).create()
    assert load_all(listed) == []
    (folder / "result.json").touch()
    with pytest.raises(UsageError, match="is damaged"):
        load_all(listed)


def test_a_flood_of_findings_is_rolled_up_with_its_subjects():
    kept = at_most((Finding("problem", "x", f"n{i} is bad", [f"n{i}"]) for i in range(100)), 2)
    assert [finding.level for finding in kept] == ["problem"] * 3
    assert sum(len(finding.subjects) for finding in kept) == 100


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_folder_that_a_kernel_wrote_is_read_as_an_earlier_result(version):
    folder = FORMATS / f"{version}-kernel"
    tables = rackbook.load(folder / "serving").tables
    assert [len(tables[name]) for name in ("summary", "launches", "requests")] == [2, 2, 6]
    points, _ = import_results(Sweep(results=folder, max_ttft_ms=1))
    assert points[["concurrency", "gpus", "good_share"]].to_numpy().tolist() == [
        [1, 2, 0],
        [2, 2, 0],
    ]
