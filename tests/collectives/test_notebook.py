"""notebooks/collectives.ipynb, in each of the ways that it is run."""

import rackbook
from rackbook.collectives import curve_summary, plot_bandwidth
from rackbook.collectives.analysis.tables import REQUIRED
from rackbook.inputs.units import format_number
from support import COLLECTIVES, ON_PATH, nccl_log, shown, wait_until


def test_rackbook_run_measures_and_prints_the_reports_path(tmp_path, cli):
    values = ["-p", "collectives=AllReduce,alltoall", "-p", "max_bytes=64k", "-p", "launches=2"]
    command = cli("run", "collectives", *values, "-p", "device=cpu", "--out", "o").finish(0)
    command.assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/collectives")
    assert command.output.endswith(f"Report: {result.folder.report}\n")
    assert result.answer in command.output
    assert "cpu" in [finding.code for finding in result.findings]
    launches = result.tables["launches"]
    assert f"{format_number(curve_summary(launches)['busbw_gb_s'][0])} GB/s" in result.answer
    assert [len(plot_bandwidth(table).axes) for table in (launches, result.tables["summary"])] == [
        2,
        2,
    ]
    assert list(result.tables["verdicts"]["verdict"]) == ["cannot tell"] * 2
    assert result.answer.startswith("Cannot tell")
    summary = result.tables["summary"]
    assert list(summary)[: len(REQUIRED)] == REQUIRED
    assert list(summary["bytes"]) == [1024 << n for n in range(7)] * 2
    assert set(result.tables["metrics"]["launch"]) == {0, 1}
    assert (
        result.folder.report.read_text().count("Gloo on CPU, 2 ranks") == 3
    )  # in the title of each plot
    assert "CPU, not GPU" in (tmp_path / "o/index.html").read_text()
    kept = {path.name for path in result.folder.path.iterdir()}
    assert kept == {"notebook.ipynb", "report.html", "result.json", "tables", "logs"}


def test_plain_papermill_makes_its_own_run_folder(tmp_path, spawn):
    (tmp_path / "notebooks").symlink_to(COLLECTIVES.parent)
    values = {"min_bytes": "4 MiB", "collectives": "reduce,gather"}
    values |= {"cuda_graph": "false", "launches": "1", "env": "NCCL_ALGO=Ring", "device": "cpu"}
    arguments = [word for name, value in values.items() for word in ("-p", name, value)]
    spawn(*shown("running.md", "papermill"), *arguments).finish(0)
    result = rackbook.load(next(tmp_path.glob("outputs/*/collectives")))
    assert (result.status, result.parameters["max_bytes"]) == ("passed", 8 << 20)
    assert list(result.tables["summary"]["bytes"]) == [4 << 20, 8 << 20] * 2
    assert result.environment["variables"]["NCCL_ALGO"] == "Ring"


def test_sizes_measured_before_a_rank_is_killed_are_drawn_and_marked(tmp_path, cli):
    values = ["-p", "collectives=all_reduce", "-p", "max_bytes=64M", "-p", "iterations=100"]
    command = cli("run", "collectives", *values, "-p", "device=cpu", "--out", "o")
    samples = tmp_path / "o/collectives/samples/samples/0-1.jsonl"
    wait_until(lambda: samples.exists() and samples.read_text().count("\n") > 2)
    command.survivors(RANK="1")[0].kill()
    command.finish(1).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/collectives")
    assert "signal 9" in result.error
    assert "all_reduce at" in result.error
    assert len(result.tables["summary"]) >= 2
    assert not result.tables["summary"]["complete"].any()
    assert not result.tables["metrics"]["complete"].any()
    assert "incomplete" in [finding.code for finding in result.findings]
    assert "(some incomplete)" in result.folder.report.read_text()


def test_a_log_with_no_rows_still_gets_a_report_and_exits_3(tmp_path, spawn):
    header = nccl_log({1024: 1}).partition("#  size")[0]
    failure = "a: Test CUDA failure common.cu:1 'out of memory'\n"
    (tmp_path / "all_reduce.log").write_text(header + failure)
    assert "out of memory" in spawn(*shown("README.md", "logs="), env=ON_PATH).finish(3).output


def test_a_file_that_is_no_log_fails_by_name(tmp_path, cli):
    (tmp_path / "x.log").write_text("hello")
    output = cli("run", "collectives", "-p", "logs=x.log").finish(1).output
    assert "x.log" in output
    assert "nccl-tests" in output
