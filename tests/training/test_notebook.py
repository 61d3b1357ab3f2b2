"""The whole notebook, on real processes and from logs."""

import pytest

import rackbook
from rackbook.training import predict_step
from support import nccl_log, options, saturating, shown


def assert_the_library_predicts_what_the_notebook_saved(result):
    tables = dict(result.tables)
    for row in tables["forecast"].sample(12, random_state=0).itertuples():
        case = (tables, row.parallelism, row.nodes, row.bandwidth_scale)
        assert predict_step(*case)["step_ms"] == pytest.approx(row.step_ms)
        assert predict_step(*case, 0.9)["step_ms"] == pytest.approx(row.slow_gpu_step_ms)
        assert row.low_ms < row.step_ms < row.high_ms


def test_quick_trains_under_each_parallelism_and_forecasts_up_to_1024_nodes(tmp_path, spawn):
    command = spawn(*shown("training.md", "run training"), "--out", "o", *options(device="cpu"))
    command.finish().assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/training")
    codes = {found.code for found in result.findings}
    assert result.status == "passed"
    assert {"cpu", "assumed-network", "fastest-measured"} <= codes
    assert not codes & {"loss-not-finite", "loss-not-falling", "replicas-differ"}

    summary, forecast = result.tables["summary"], result.tables["forecast"]
    assert list(summary["parallelism"]) == ["ddp", "fsdp", "hsdp"]
    assert list(summary["tokens_per_s"]) == pytest.approx(list(256e3 / summary["step_ms"]))
    assert (summary[["compute_ms", "predicted_ms", "peak_memory_bytes"]] > 0).all(axis=None)
    assert summary["mfu"].isna().all()
    assert len(result.tables["ranks"]) == 6
    assert len(forecast) == 3 * 11 * 3
    assert list(forecast.query("not extrapolated")["step_ms"]) == list(summary["predicted_ms"])
    assert set(forecast.query("nodes == 1024")["basis"]) == {"link rate"}
    assert_the_library_predicts_what_the_notebook_saved(result)
    assert result.folder.report.read_text().count("data:image/png") == 2


def test_logs_and_a_gpu_type_give_a_forecast_without_a_launch(tmp_path, spawn):
    names = ("all_reduce", "all_gather", "reduce_scatter")
    log = "".join(nccl_log(saturating(350), name, ranks=32, nodes=4) for name in names)
    (tmp_path / "nccl.log").write_text(log)
    values = options(forecast_nodes="16,100")
    spawn(*shown("training.md", "gpu=H100"), "--out", "o", *values).finish(0)
    result = rackbook.load(tmp_path / "o/training")
    forecast = result.tables["forecast"]
    assert "ranks" not in result.environment
    assert set(forecast["nodes"]) == {4, 16, 100}
    assert forecast["extrapolated"].all()
    assert forecast.query("fits and bandwidth_scale == 1")["mfu"].between(0.35, 0.4).all()
    subjects = {found.code: found.subjects for found in result.findings}
    assert (subjects["does-not-fit"], subjects["forecast-only"]) == (["ddp"], [])
    assert_the_library_predicts_what_the_notebook_saved(result)


def test_a_model_that_cannot_fit_is_refused_before_any_rank_builds_it(tmp_path, cli):
    cli("run", "training", "--out", "o", *options(model="70B", device="cpu")).finish(1)
    result = rackbook.load(tmp_path / "o/training")
    assert "-p model=" in result.error
    assert "ranks" not in result.environment
