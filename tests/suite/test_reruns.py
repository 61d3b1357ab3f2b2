"""Interleaving, reruns and rebuilt reports."""

import re
import shutil
import signal

import rackbook
from support import ROOT, wait_until, write_timer


def test_an_interleaved_sweep_takes_turns_and_its_index_gives_verdicts(tmp_path, cli):
    write_timer(tmp_path / "timer.ipynb")
    sweep = ["--sweep", "level=100,130", "--interleave", "-p", "launches=3", "-p", "drifting=yes"]
    done = cli("run", "timer", *sweep, "--out", "o").finish(0)
    assert (tmp_path / "order.txt").read_text().split() == [
        "100",
        "130",
        "130",
        "100",
        "100",
        "130",
    ]
    result = rackbook.load(tmp_path / "o/timer-level=130")
    assert (result.status, list(result.tables["metrics"]["launch"])) == ("passed", [0, 1, 2])
    assert re.search(r"warning +level=130 .* level=100.* worse.*1\.30×", done.output)
    assert "<td>worse</td>" in (tmp_path / "o/index.html").read_text()
    assert "launch-2/report.html" in result.folder.report.read_text()
    assert "one after the other" not in done.output


def test_an_interrupted_interleave_keeps_its_launches_and_passes_nothing(tmp_path, cli):
    stall = "import time\nif level == 2: open('stalled', 'w'); time.sleep(99)"
    write_timer(tmp_path / "timer.ipynb", stall)
    command = cli("run", "timer", "--sweep", "level=1,2", "--interleave", "--out", "o")
    wait_until((tmp_path / "stalled").exists)
    command.process.send_signal(signal.SIGINT)
    command.finish(1).assert_nothing_is_left()
    first, second = (rackbook.load(tmp_path / f"o/timer-level={level}") for level in (1, 2))
    assert (first.status, second.status) == ("interrupted", "interrupted")
    assert (len(first.tables["metrics"]), first.parameters["launches"]) == (1, 5)


def test_a_rerun_needs_only_the_folder_and_first_says_what_differs(tmp_path, cli):
    (tmp_path / "rackbook.toml").write_text('partition = "then"')
    notebook = write_timer(tmp_path / "timer.ipynb")
    values = ["-p", "level=7", "-p", "seed=3", "--expect", "time < 5"]
    cli("run", "timer", *values, "--out", "o", env={"NCCL_ALGO": "Ring"}).finish(3)
    notebook.unlink()
    (tmp_path / "rackbook.toml").write_text("damaged")
    shutil.move(tmp_path / "o", tmp_path / "moved")

    output = cli("rerun", "moved", "--out", "again").finish(3).output
    assert output.index("NCCL_ALGO: Ring then, none now") < output.index("Running timer")
    first, second = (rackbook.load(tmp_path / name / "timer") for name in ("moved", "again"))
    assert first.parameters == second.parameters
    assert first.tables["metrics"].equals(second.tables["metrics"])
    assert '"partition": "then"' in (tmp_path / "again/run.json").read_text()
    assert "of its own" in cli("rerun", "moved", "--out", "moved").finish(2).output


def test_pages_are_rebuilt_in_a_copied_folder_and_damage_is_named(tmp_path, cli):
    copy = shutil.copytree(ROOT / "tests/record/formats/1", tmp_path / "copy")
    record = (copy / "collectives/result.json").read_bytes()
    for page in copy.rglob("*.html"):
        page.unlink()
    cli("report", copy).finish(0)
    assert "How fast are the collectives?" in (copy / "collectives/report.html").read_text()
    assert "collectives/report.html" in (copy / "index.html").read_text()
    assert (copy / "collectives/result.json").read_bytes() == record
    assert "max_bytes" in cli("rerun", copy, "--dry-run").finish(0).output
    lone = shutil.copytree(copy / "collectives", tmp_path / "site/collectives")
    (tmp_path / "site/index.html").write_text("mine")
    assert "index.html" in cli("report", lone).finish(2).output
    for name in ("collectives/notebook.ipynb", "collectives/tables/summary.parquet", "run.json"):
        (copy / name).write_text('{"format": 1}')
        assert f"{name} is damaged" in cli("report", copy).finish(2).output
