"""Real nccl-tests output, compared with its expected values and saved in many forms."""

import bz2
import gzip
import json
import re

import pandas as pd
import pytest

from rackbook.collectives import explain, read_logs
from rackbook.collectives.measuring.measurement import import_logs
from rackbook.collectives.readers.parser import parse_file

HARD = [
    "h100_1node_debug_lines_inside_rows.log",
    "h100_2nodes_failed_run_then_exponent_times.log",
    "a100_1node_old_alltoall.log",
    "a100_2nodes_efa_srun_label_debug.log",
    "rtx4090_1node_runs_that_die_early.log",
]


def some(value):
    return None if pd.isna(value) else value


@pytest.mark.slow
def test_every_log_agrees_with_its_expected_values(real_logs):
    expected = json.loads((real_logs / "expected.json").read_text())
    assert set(expected) == {path.name for path in real_logs.glob("*.log")}
    for name, sections in expected.items():
        table, parsed = read_logs(real_logs / name), parse_file(real_logs / name).sections
        assert len(parsed) == len(sections), name
        for index, (section, right) in enumerate(zip(parsed, sections, strict=True)):
            rows = table[table["section"] == index]
            out, inside = rows[~rows["in_place"]], rows[rows["in_place"]]
            got = {
                "rows": len(out),
                "complete": section.average is not None,
                "avg_busbw": section.average,
                "ranks": len(section.devices) or None,
                "peak_busbw_out_of_place": some(out["busbw_gb_s"].max()),
                "peak_busbw_in_place": some(inside["busbw_gb_s"].max()),
                "wrong_total": some(rows["wrong"].sum(min_count=1)),
            }
            if len(rows):
                got |= {key: some(rows[key].iloc[0]) for key in ("ranks", "nodes", "complete")}
                got |= {"first_bytes": rows["bytes"].iloc[0], "last_bytes": rows["bytes"].iloc[-1]}
                got |= {"collective": right["collective"] and rows["collective"].iloc[0]}
            assert got == {key: right[key] for key in got}, (name, index)


@pytest.mark.slow
def test_every_pair_agrees_with_its_expected_value(real_logs):
    folder = real_logs / "pairwise_17nodes"
    right = json.loads((folder / "expected.json").read_text())
    measured = import_logs(folder)
    rows = measured.launches
    values = rows[(rows["collective"] == "sendrecv") & rows["complete"]].groupby("series")
    complete = {pair["file"]: pair["value"] for pair in right["pairs"].values() if pair["complete"]}
    assert values["busbw_gb_s"].mean().to_dict() == pytest.approx(complete, abs=0.006)
    died = {s for f in measured.findings if f.code == "run-died" for s in f.subjects if ".log" in s}
    assert died == {f"{pair}.log" for pair in right["incomplete_pairs"]}
    assert [f.code for f in measured.findings if f.level == "warning"] == ["not-a-log"]


@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("a100_1node_old_all_gather_no_redop_no_root", "all_gather"),
        ("a100_1node_old_all_reduce_error_column", "all_reduce"),
        ("a100_1node_old_alltoall", "alltoall"),
        ("a100_1node_old_broadcast_root_only", "broadcast"),
        ("a100_1node_old_reduce_redop_and_root", "reduce"),
        ("h100_2nodes_efa_srun_label_table_only", "all_reduce"),
        ("rtx3090_4nodes_one_size_per_run", "all_reduce"),
        ("k80_2nodes_validation_off", "unknown"),
    ],
)
def test_an_unnamed_collective_is_inferred_from_its_table(real_logs, tmp_path, name, collective):
    (tmp_path / "gather.log").symlink_to(real_logs / f"{name}.log")  # a name that misleads
    assert set(read_logs("gather.log")["collective"]) == {collective}


def test_inference_agrees_with_the_logs_that_name_their_collective(real_logs, tmp_path):
    for path in real_logs.glob("*five_collectives.log"):
        (tmp_path / "x").write_text(re.sub(".*Collective test.*\n", "", path.read_text()))
        assert list(read_logs("x")["collective"]) == list(read_logs(path)["collective"])


def test_the_files_name_or_the_user_decides_only_between_what_fits(real_logs, tmp_path):
    (tmp_path / "SendRecv-1.log").symlink_to(real_logs / "k80_2nodes_validation_off.log")
    assert set(read_logs("SendRecv-1.log")["collective"]) == {"sendrecv"}
    assert set(import_logs("SendRecv-1.log", ["all_reduce"]).summary["collective"]) == {
        "all_reduce"
    }


def prefixed(template):
    return lambda text: "".join(
        template.format(n=n, s=n % 60) + line for n, line in enumerate(text.splitlines(True))
    ).encode()


SAVED = {
    "srun": prefixed("   0: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "kubectl": prefixed("[pod/w-0/main] 2026-01-02T03:04:{s:02}.{n:09}Z "),
    "epoch": prefixed("17000{n:05}.5 "),
    "cat -n": prefixed("{n:6}\t"),
    "compose": prefixed("\x1b[36mworker-1  | \x1b[0m"),
    "quoted": prefixed("> "),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "latin-1": lambda text: f"é\n{text}".encode("latin-1"),
    "web page": lambda text: text.replace("  ", "\xa0 ").encode(),
    "squeezed": lambda text: re.sub(" +", " ", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(real_logs, tmp_path, form):
    for name in HARD:
        (tmp_path / name).write_bytes(SAVED[form]((real_logs / name).read_text()))
        saved, clean = (read_logs(at / name).drop(columns="source") for at in (tmp_path, real_logs))
        pd.testing.assert_frame_equal(saved, clean, obj=name)


def findings(*paths):
    measured = import_logs(paths)
    return {found.code: found for found in measured.findings + explain(measured.launches)}


def test_a_run_that_died_is_reported_with_its_error(real_logs):
    found = findings(real_logs / "h100_2nodes_failed_run_then_exponent_times.log")
    assert found["run-died"].level == "problem"
    assert "remote process exited" in found["run-died"].text
    assert "plateau" not in found  # the run that follows collapses, and has none
    assert re.search(r"9\.27\D+256 MiB", found["dip"].text)


def test_a_slow_run_is_distinguished_from_a_healthy_one(real_logs):
    found = findings(real_logs / "gh200_*.log")["slower-run"]
    assert found.subjects == ["gh200_2nodes_slingshot_disabled_slow.log"]


@pytest.mark.parametrize(
    ("name", "code", "pattern"),
    [
        ("h100_1node_8ranks_five_collectives", "published", r"105%\D+460 GB/s"),
        ("h100_1node_8ranks_five_collectives", "size-skipped", "24.7 GiB"),
        ("h100_1node_debug_lines_inside_rows", "transport", "no network"),
        ("a100_2nodes_efa_mpirun_tag_old_layout", "transport", "efa.*GPUDirect"),
        ("h100_1node_4ranks_all_reduce", "published", "369 GB/s"),
    ],
)
def test_a_healthy_log_raises_no_alarm(real_logs, name, code, pattern):
    found = findings(real_logs / f"{name}.log")
    assert re.search(pattern, found[code].text)
    assert {finding.level for finding in found.values()} == {"info"}
