import os
import pty
import re
import subprocess
import termios

import pytest

import rackbook
from support import RACKBOOK, ROOT, write_benchmark, write_notebook

METRICS = """
import pandas, rackbook
run = rackbook.start("own")
rows = {"case": "copy", "metric": "rate", "unit": "GB/s", "better": "higher", "launch": [0, 1]}
run.save("metrics", pandas.DataFrame(rows).assign(value=[width * 111.0, width * 111.0]))
if width > 2:
    run.add(rackbook.Finding("problem", "too-wide", "It is too wide."))
"""


def test_list_shows_questions_parameters_defaults_and_presets(cli):
    output = cli("list").finish(0).output
    for words in (
        "How fast are the collectives?",
        "min_bytes=1K",
        "launches=3",
        "preset full",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["colectives"], "Did you mean 'collectives'?"),
        (["all", "-p", "max_byte=1M"], "no parameter 'max_byte'. Did you mean 'max_bytes'?"),
        (["all", "-p", "max_bytes", "8M"], "KEY=VALUE"),
        (["all", "--preset", "ful"], "Did you mean 'full'?"),
        (["all", "-f", "absent.yaml"], "cannot read absent.yaml"),
        (["all", "--nodes", "2"], "Add --slurm"),
        (["all", "--each-node"], "Add --slurm"),
        (["all", "--slurm", "--nodes", "two"], "whole number"),
        (["all", "--slurm", "--sbatch=--array=1-3"], "job array"),
        (["all", "--slurm", "--time", "soon"], "'soon'"),
        (["all", "--slurm", "--nodes", "2", "-p", "nodes=4"], "disagree"),
        (["all", "-p", "logs=broken.ipynb", "rackbook.toml"], "join them with commas"),
        (["broken.ipynb"], "cannot be read as a notebook"),
    ],
)
def test_bad_usage_exits_2_before_anything_is_made(tmp_path, cli, arguments, message):
    (tmp_path / "broken.ipynb").write_text("{")
    assert message in cli("run", *arguments).finish(2).output
    assert not (tmp_path / "outputs").exists()


def test_a_dry_run_shows_the_values_and_writes_nothing(tmp_path, cli):
    output = (
        cli("run", "all", "--preset", "full", "--sweep", "seed=1,2", "--dry-run").finish(0).output
    )
    assert output.count("* max_bytes = 8G") == 2
    assert not (tmp_path / "outputs").exists()


def test_a_sweeps_index_plots_the_metrics_and_a_problem_exits_3(tmp_path, cli):
    write_notebook(tmp_path / "own.ipynb", METRICS, parameters="width = 1")
    output = cli("run", "own.ipynb", "--sweep", "width=1,4").finish(3).output
    (index,) = tmp_path.glob("outputs/*/index.html")
    assert output.endswith(f"Report: {index}\n")
    assert "It is too wide." in output
    assert "own-width=4: 1 problem" in output
    for words in ('alt="own by width', ">444<", ">111<", ">1 problem<"):
        assert words in index.read_text()
    assert rackbook.load(index.parent / "own-width=4").parameters == {"width": 4}


def test_nothing_in_an_existing_folder_is_overwritten(tmp_path, cli):
    write_notebook(tmp_path / "own.ipynb", "print(word)", parameters="word = ''")
    for word in ('"one" \\ {x}', "two"):
        cli("run", "own", "--out", "o", "-p", f"word={word}").finish(0)
    first = (tmp_path / "o/own.attempt-1/report.html").read_text()
    assert '<pre class="said">"one" \\ {x}\n</pre>' in first
    cli("run", "own", "--out", "o", "--sweep", "word=three").finish(0)
    assert 'href="own/' not in (tmp_path / "o/index.html").read_text()
    (tmp_path / "index.html").write_text("mine")
    assert "index.html" in cli("run", "own", "--out", ".").finish(2).output
    assert (tmp_path / "index.html").read_text() == "mine"


def test_a_kernelspec_for_another_environment_is_not_used(tmp_path, cli):
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text(
        '{"argv": ["false"], "language": "python"}'
    )
    write_notebook(tmp_path / "own.ipynb", "import rackbook")
    assert "own: passed" in cli("run", "own", env={"JUPYTER_PATH": str(tmp_path)}).finish(0).output


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(tmp_path, cli, monkeypatch):
    worker = "def worker(rank):\n    import time\n    for step in range(1, 5):\n"
    worker += "        time.sleep(0.2)\n        rank.progress(f'step {step}', step / 5)"
    write_benchmark(tmp_path / "own.ipynb", worker)
    log = cli("run", "own", "--out", "o").finish(0).output
    assert re.search(r"own: 20%, \d\d:\d\d left", log)
    assert "step 1" not in (tmp_path / "o/own/report.html").read_text()

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    monkeypatch.setenv("TQDM_MININTERVAL", "0")  # or it skips a step that is read late
    subprocess.run([*RACKBOOK, "run", "own"], stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    assert "\rown  80% |████" in screen
    assert " left, launch 1 of 1, step 4" in screen


def test_run_all_uses_an_active_environment_and_runs_all_unless_a_notebook_is_named(
    tmp_path, spawn
):
    """A copy of the scripts has no .venv, and must not make one."""
    subprocess.run(["cp", "-r", ROOT / "run_all.sh", ROOT / "scripts", tmp_path], check=True)
    write_notebook(tmp_path / "own.ipynb", parameters="seed = 0")
    active = {"PATH": f"{os.path.dirname(RACKBOOK[0])}:{os.environ['PATH']}"}  # noqa: PTH120
    every = spawn("./run_all.sh", "-p", "seed=1", "--dry-run", env=active).finish(0).output
    named = spawn("./run_all.sh", "--dry-run", "own", env=active).finish(0).output
    assert "collectives:" in every
    assert "collectives:" not in named
    assert not (tmp_path / ".venv").exists()
