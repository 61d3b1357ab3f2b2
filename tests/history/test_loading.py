"""`rackbook.load_metrics`, on folders as users have them."""

import json
import shutil
from pathlib import Path

import pytest

import rackbook
from nights import date_of, node, write_night
from rackbook.record.tables import METRICS
from support import ROOT, blocks


def test_runs_at_any_depth_become_one_table_with_their_dates_and_settings():
    about = {"nodes": [node("a"), node("b")], "versions": {"nccl": "2.27"}}
    write_night("outputs/x/own", 3, {"c": 3}, variables={"NCCL_ALGO": "Ring"}, **about)
    write_night("outputs/x/own.attempt-1", 2, {"c": 2})
    for size in (1, 2):
        swept = {"point": {"size": size}, "parameters": {"size": size, "names": ["p", "q"]}}
        write_night(f"outputs/old/sweep/own-size={size}", size - 1, {"c": size - 1}, **swept)
    write_night("outputs/old/sweep/own-size=1/launch-0", 8, {"c": 8})
    write_night("outputs/old/sweep/own-size=1-confirmation-default", 9, {"c": 9}, confirms="size=1")
    shutil.copytree("outputs/x", "outputs/copy of x")
    Path("outputs/loop").symlink_to(".")

    metrics = rackbook.load_metrics(["outputs", "outputs/*/own", Path("outputs/x/own/result.json")])
    assert list(metrics["value"]) == [0, 1, 2, 3]
    assert list(metrics["date"]) == list(map(date_of, range(4)))
    assert metrics[list(METRICS)].dtypes.astype(str).to_dict() == METRICS
    assert list(metrics.query("parameter_size == 2")["parameter_names"]) == ["p,q"]
    last = metrics.iloc[-1][["nodes", "hosts", "version_nccl", "variable_NCCL_ALGO"]]
    assert list(last) == [2, "a,b", "2.27", "Ring"]


def edit(**changes):
    def apply(folder):
        record = json.loads((folder / "result.json").read_text())
        (folder / "result.json").write_text(json.dumps(record | changes))

    return apply


DAMAGE = {
    "cut short": lambda folder: (folder / "result.json").write_text('{"format": 1, "note'),
    "no result": lambda folder: (folder / "result.json").unlink(),
    "bad table": lambda folder: (folder / "tables/metrics.parquet").write_text("PAR1"),
    "no table": lambda folder: shutil.rmtree(folder / "tables"),
    "running": edit(status="running"),
    "failed": edit(status="failed"),
    "newer": edit(format=99),
    "bad date": edit(started="yesterday"),
    "no date": edit(started=None),
    "bad nodes": edit(environment={"nodes": 4}),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_or_unfinished_run_is_named_and_skipped(kind):
    write_night("runs/good", 0, {"c": 1})
    DAMAGE[kind](write_night("runs/bad", 1, {"c": 2}).folder.path)
    shutil.rmtree(write_night("runs/report", 2, {"c": 3}, notebook="compare").folder.tables)
    with pytest.warns(UserWarning, match="runs/bad") as caught:
        assert list(rackbook.load_metrics("runs")["value"]) == [1]
    assert len(caught) == 1


def test_without_a_usable_run_the_table_is_empty_and_without_any_run_it_is_an_error():
    write_night("runs/a", 0, {"c": 1}, status="interrupted")
    with pytest.warns(UserWarning, match="runs/a"):
        assert rackbook.load_metrics("runs")[["date", "value"]].empty
    Path("empty").mkdir()
    for path in ("empty", "absent", ""):
        with pytest.raises(rackbook.Error):
            rackbook.load_metrics(["runs", path])


def test_released_folders_load_as_the_docs_show():
    Path("outputs").symlink_to(ROOT / "tests/record/formats")
    scope = {}
    exec(*blocks("history.md", "python"), scope)
    assert set(scope["metrics"]["notebook"]) == {"collectives", "serving"}
    saved = rackbook.load("outputs/1/collectives").tables["metrics"]
    assert list(scope["peaks"]["value"]) == list(
        saved.query("metric == 'peak_busbw_gb_s'")["value"]
    )
