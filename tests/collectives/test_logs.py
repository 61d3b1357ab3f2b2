"""Generated logs, for cases that the real logs do not cover."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackbook.collectives import read_logs
from rackbook.collectives.measuring.measurement import import_logs
from rackbook.collectives.readers.parser import Parser
from rackbook.inputs.nccl_conventions import COLLECTIVES
from support import nccl_log, saturating

RATES = st.dictionaries(st.integers(10, 36).map(lambda p: 1 << p), st.floats(2, 900), min_size=1)
NOISE = [
    "7host0:100:100 [0] NCCL INFO AllReduce: 4096 Bytes -> Algo RING",
    "[2026-01-02 03:04:05] 7host0:100:100 [0] NCCL INFO comm 0x1 - Init COMPLETE",
    "\n7host0:100:100 [0] net.cc:1 NCCL WARN slow",
    "libfabric:77:1690073380::core:core:init():191<warn> failed 1 2 3 4",
]


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "x.log").write_text(text)
        return read_logs("x.log")

    return read_text


@given(RATES, st.sampled_from(COLLECTIVES), st.integers(0, 120), st.randoms(), st.booleans())
def test_messages_inside_rows_change_no_value(read, rates, collective, wrong, draw, labelled):
    text = nccl_log(rates, collective, wrong=wrong)
    clean = read(text)
    assert list(clean["busbw_gb_s"][::2]) == pytest.approx(list(rates.values()), abs=0.006)
    assert set(clean["wrong"].dropna()) == {wrong}

    def interrupt(row):
        return "".join(
            part + draw.choice(["", *(f"{n}\n" for n in NOISE)]) for part in row.groups()
        )

    half = r"((?: +[\d.N/A]+){4})"
    noisy = re.sub(rf"(.* float +\w+ +-?\d){half}{half}$", interrupt, text, flags=re.M)
    assert read(re.sub("(?m)^", " 0: " * labelled, noisy)).equals(clean)


@given(RATES, st.data())
def test_a_log_that_is_cut_anywhere_gives_no_false_value(read, rates, data):
    text = nccl_log(rates)
    whole = read(text).drop(columns="complete")
    cut = read(text[: data.draw(st.integers(text.index("# nThread"), text.index("# Avg")))])
    assert not cut["complete"].any()
    assert cut.drop(columns="complete").equals(whole[: len(cut)])


@given(RATES, st.sampled_from(COLLECTIVES), st.sampled_from([2, 3, 8, 64]))
def test_inference_is_right_or_says_unknown(read, rates, collective, ranks):
    unnamed = nccl_log(rates, collective, ranks).partition("\n")[2]
    assert set(read(unnamed)["collective"]) <= {collective, "unknown"}


WORDS = "#|nThread|size|count|type|root|time|1|-1|0.00|1e+07|inf|N/A|float|sum|\n|\n|Avg|:|\0"


@given(st.lists(st.sampled_from(WORDS.split("|")), max_size=80))
def test_no_text_breaks_the_parser(read, words):
    rows = read(nccl_log({1024: 1.0}) + "  ".join(words))
    assert rows["bytes"][0] == 1024


def test_mpiruns_tag_in_the_middle_of_a_line_loses_nothing(read):
    text, tag = nccl_log({1024: 1.0}), "[1,0]<stdout>:"
    tagged = re.sub("(?m)^", tag, text).replace("Pid ", f"Pi{tag}d ").replace("1.00", f"1.{tag}00")
    assert read(tagged).equals(read(text))


def test_a_containers_json_log_reads_as_the_plain_one(read):
    text = nccl_log(saturating(100))
    wrapped = "".join(json.dumps({"log": line, "n": 1}) + "\n" for line in text.splitlines(True))
    assert read(wrapped).equals(read(text))


def test_a_starred_error_costs_no_cell(read):
    rows = read("# nThread 1\n8 2 float sum 1.0 1.0 1.0 3e-01* 2.0 0.5 0.5 3e-01*")
    assert list(rows["time_us"]) == [1, 2]


def test_the_oldest_layout_has_its_times_in_milliseconds(read):
    rows = read("33554432 8388608 float sum 3.500 9.59 14.38 0e+00\n Avg bus bandwidth : 14.38")
    assert (rows["time_us"][0], rows["complete"][0]) == (3500, True)


def test_rccl_output_with_its_extra_lines_and_columns(read):
    rows = read(
        "# nThread 1 nGpus 2\nrccl-tests: Version develop:0\n"
        "# Rank 0 Pid 1 on a device 0 [0000:05:00.0] AMD Instinct MI300X\n"
        "# Rank 1 Pid 1 on a device 1 [0000:26:00.0] AMD Instinct MI300X\n"
        "RCCL version : 2.27.7\n#    in-place\n"
        "# size count type redop root time algbw busbw #wrong algo proto nchannels\n"
        "1048576 262144 float sum 0 50.00 20.97 20.97 2e+06 RING LL 16\n"
        "# Avg bus bandwidth : 20.97\n"
    )
    (row,) = rows.itertuples()
    assert (row.collective, row.ranks, row.in_place, row.wrong) == ("reduce", 2, True, 2_000_000)


def test_per_iteration_columns_and_timestamps_are_ignored(read):
    half = " time algbw busbw #wrong i_min i_max i_p99 i_cv%"
    rows = read(
        f"# size count type redop root{half}{half} timestamp\n"
        "8 2 half sum -1 10.0 1.00 1.75 0 1 2 3 4 20.0 0.50 0.88 0 5 6 7 8 2026-01-02 03:04:05\n"
    )
    assert list(rows["busbw_gb_s"]) == [1.75, 0.88]


def test_the_hosts_time_is_not_taken_for_the_collectives(read):
    assert read(nccl_log({1024: 1.0}).replace(" time", " cputime"))["time_us"].isna().all()


def test_runs_that_were_concurrent_are_kept_apart_by_their_labels():
    logs = [nccl_log({1024: rate, 2048: rate}, "broadcast", ranks=1) for rate in (100, 200)]
    turns = zip(*(log.splitlines() for log in logs), strict=True)
    parser = Parser()
    parser.feed(f"{task}: {line}" for turn in turns for task, line in enumerate(turn))
    algbw = [[section.results(row)[True][1] for row in section.rows] for section in parser.sections]
    assert algbw == [["100.00"] * 2, ["200.00"] * 2]


def test_a_file_that_is_no_such_log_is_named(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(bytes(range(256)) * 999)
    (tmp_path / "notes.c").write_text("case 1 2 int x;\nsrun: error: oops")
    (tmp_path / "empty.log").touch()
    with pytest.raises(ValueError, match=r"empty.log, notes.c and photo.jpg"):
        read_logs(["empty.log", "notes.c", "photo.jpg"])
    (tmp_path / "x.log").write_text(nccl_log({1024: 1.0}))
    with pytest.warns(UserWarning, match="photo.jpg"):
        assert len(read_logs(["photo.jpg", "x.log"])) == 2


def test_a_cut_off_archive_is_read_up_to_the_cut(tmp_path):
    packed = gzip.compress("".join(nccl_log(saturating(rate)) for rate in range(1, 99)).encode())
    (tmp_path / "x.gz").write_bytes(packed[: len(packed) // 2])
    measured = import_logs("x.gz")
    assert 0 < measured.summary["section"].max() < 97
    assert "damaged-log" in [finding.code for finding in measured.findings]


def test_repeats_are_launches_and_other_settings_or_folders_are_series(tmp_path):
    log = nccl_log(saturating(100))
    for folder, text in {"a": log * 3 + log.replace("float", "half"), "b": log}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.log").write_text(text)
    launches = import_logs(["a", "b"]).launches.groupby("series")["launch"].nunique().to_dict()
    assert launches == {"a/x.log, dtype float": 3, "a/x.log, dtype half": 1, "b/x.log": 1}


def alarms(path):
    return {it.code for it in import_logs(path).findings if it.level != "info"}


@given(st.randoms(), st.integers(2, 3), st.booleans())
@settings(max_examples=25)
def test_copies_are_recognized_in_any_order_of_their_lines(tmp_path, draw, copies, has_title):
    log = nccl_log({1024: 1, 2048: 2}, ranks=2).splitlines(True)[not has_title :]
    turns = list(range(copies)) * (len(log) - 1)
    draw.shuffle(turns)
    # The copies overlap, because none ends before all have started.
    for copy in range(copies):
        turns.insert(draw.randint(copies * (len(log) - 1) - 1, len(turns)), copy)
    lines = [iter(log) for _ in range(copies)]
    (tmp_path / "x.log").write_text("".join(next(lines[copy]) for copy in turns))
    measured = import_logs("x.log")
    problems = {it.code for it in measured.findings if it.level == "problem"}
    assert (problems, len(measured.launches)) == ({"separate-copies"}, 0)


def test_a_run_that_died_before_another_is_no_copy(tmp_path):
    log = nccl_log({1024: 1, 2048: 2})
    (tmp_path / "x.log").write_text(log.partition("#  size")[0] + log + log)
    assert alarms("x.log") == {"run-died"}


ESCAPED = {
    "ansible": lambda out: f"ok: [a] => {json.dumps(out)}\n",
    "indented": lambda out: f"ok: [a] => {json.dumps(out, indent=4)}\n",
    "python": lambda out: repr(out["stdout"].encode()),
    "twice": lambda out: json.dumps(json.dumps(out["stdout"].replace("\n", "\r\n"))),
}


@pytest.mark.parametrize("form", ESCAPED)
@pytest.mark.parametrize("runs", [1, 30])
def test_a_log_with_escaped_newlines_reads_as_the_plain_one(read, form, runs):
    text = nccl_log(saturating(100)) * runs
    escaped = ESCAPED[form]({"stdout": text, "stdout_lines": text.splitlines()})
    assert read(escaped).equals(read(text))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: " ".join(text.split()).encode(),
        lambda text: text.replace("\n", "#012").encode(),
        lambda text: text.replace("\n", "<br>").encode(),
        lambda text: re.sub(r"(Avg bus bandwidth *:).*", r"\1 ***", text).encode(),
        lambda text: gzip.compress((text * 40).encode(), 0)[:-3000],
    ],
)
def test_unreadable_input_is_not_a_dead_job(tmp_path, damage):
    (tmp_path / "x.log").write_bytes(damage(nccl_log(saturating(100))))
    found = alarms("x.log")
    assert found & {"unreadable-run", "partial-log", "damaged-log"}
    assert "run-died" not in found


def json_output(okay="unchecked", wrong=0):
    """What `all_reduce_perf -g 4 -J` writes on two nodes."""
    half = {"time": 10.0, "alg_bw": 100.0, "bus_bw": 175.0, "nwrong": wrong}
    row = {"count": 1, "type": "float", "redop": "sum", "root": "    -1"}
    device = {"group": 0, "device": 0, "device_hex": "0000:10:00", "device_info": "NVIDIA X1"}
    devices = [device | {"rank": 4 * n, "hostname": f"node{n}"} for n in range(2)]
    return {
        "version": 2,
        "args": ["./build/all_reduce_perf", "-g", "4"],
        "env": ["HF_TOKEN=hunter2", "NCCL_ALGO=Ring"],
        "config": {"nthreads": 1, "ngpus": 4, "devices": devices},
        "results": [
            {"size": n << 20, **row, "out_of_place": half, "in_place": half} for n in (1, 2)
        ],
        "out_of_bounds": {"count": wrong, "okay": "true"},
        "average_bus_bandwidth": {"bandwidth": 175.0, "okay": okay},
        "errors": [""],
    }


@pytest.mark.parametrize("options", [{}, {"indent": 2, "sort_keys": True}])
def test_json_output_is_read_without_its_environment(read, options):
    rows = read(json.dumps(json_output(), **options))
    columns = [
        "collective",
        "group_size",
        "nodes",
        "time_us",
        "busbw_gb_s",
        "algorithm",
        "complete",
    ]
    assert rows[columns].to_numpy().tolist() == [["all_reduce", 8, 2, 10, 175, "ring", True]] * 4
    assert "hunter2" not in rows.to_csv() + repr(import_logs("x.log").findings)
    assert alarms("x.log") == set()


def test_json_output_keeps_its_failures(read):
    assert set(read(json.dumps(json_output("false", wrong=3)))["wrong"]) == {3}
    assert alarms("x.log") == {"test-failed"}
    text = json.dumps(json_output())
    with pytest.warns(UserWarning, match="JSON"):
        assert list(read(text[: text.rindex('"in_place"')])["complete"]) == [False, False]
    assert alarms("x.log") == {"damaged-log"}
    with pytest.raises(ValueError, match="JSON"):
        read(text[: text.index('"config"')])
