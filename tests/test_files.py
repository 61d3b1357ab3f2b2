import bz2
import gzip
import lzma
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.inputs import files, paths
from rackbook.inputs.paths import find_files


def test_files_folders_globs_and_lists_give_each_file_once_in_natural_order(tmp_path):
    (tmp_path / "logs" / "deep").mkdir(parents=True)
    for name in ("n10.log", "n2.log", "deep/a[1].log", ".hidden"):
        (tmp_path / "logs" / name).touch()

    def names(given):
        return [path.name for path in find_files(given)]

    assert names("logs") == ["a[1].log", "n2.log", "n10.log"]
    assert names("logs/n*.log") == ["n2.log", "n10.log"]
    assert names(tmp_path / "logs/deep/a[1].log") == ["a[1].log"]
    assert names(["logs/n10.log", "logs"]) == ["n10.log", "a[1].log", "n2.log"]


@pytest.mark.parametrize("pattern", ["absent.log", "*.log", ""])
def test_a_pattern_that_finds_nothing_is_an_error(pattern):
    with pytest.raises(UsageError, match="no file found"):
        find_files(pattern)


def test_input_past_the_limits_is_refused(tmp_path, monkeypatch):
    (tmp_path / "huge.yaml").write_text("#" * (files.MAX_TYPED + 1))
    with pytest.raises(UsageError, match="1 MiB"):
        files.read_typed(tmp_path / "huge.yaml")
    monkeypatch.setattr(paths, "MAX_FILES", 1)
    with pytest.raises(UsageError, match="over 1 files"):
        find_files(tmp_path)


def test_what_pasting_brings_is_dropped_and_lines_keep_their_numbers(tmp_path):
    (tmp_path / "a").write_text("```yaml\n\x1b[32mkey\x1b[0m:\xa0“value”\n```\n")
    assert files.read_typed(tmp_path / "a") == '\nkey: "value"\n\n'


@pytest.mark.parametrize("said", ["its lengths are odd", "lengths, line 2: odd"])
def test_an_error_names_its_file_once(said):
    with pytest.raises(UsageError, match=r"^lengths[:,] (?!lengths)"), files.reading("lengths"):
        raise UsageError(said)


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path):
    (tmp_path / "~$t.csv").touch()
    assert [path.name for path in find_files("~$t.csv")] == ["~$t.csv"]
    with pytest.raises(UsageError, match="no file found at '~nobody-here/a'"):
        find_files("~nobody-here/a")


ENCODINGS = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@given(
    st.text(st.characters(exclude_categories=["C"]), max_size=20),
    st.sampled_from([0, 3, 3000]),
    st.sampled_from(["utf-8", "utf-8-sig", *ENCODINGS]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(list(PACKERS)),
    st.sampled_from(list(PACKERS)),
)
def test_a_file_reads_the_same_however_it_was_saved_and_named(
    word, lines, encoding, newline, packing, suffix
):
    text = "# Parameters for the acceptance run\n" + "seed: 1\n" * lines + f"name: {word}\n"
    path = Path(f"saved{suffix}")
    path.write_bytes(PACKERS[packing](text.replace("\n", newline).encode(encoding)))
    assert files.read_text(path, 1 << 20) == text


@pytest.mark.parametrize("stray", [b"\xe9", b"\0" * 500, b"\x1b[32m" * 9, bytes(range(256))])
@pytest.mark.parametrize("lines_before", [0, 1, 2000])
def test_stray_bytes_in_a_log_do_not_change_how_the_rest_reads(stray, lines_before):
    line = "1024  256  float  12.5 µs\n"
    Path("log").write_bytes(line.encode() * lines_before + stray + b"\n" + line.encode() * 3)
    assert files.read_text(Path("log"), 1 << 20).count(line) == lines_before + 3


@pytest.mark.parametrize("packing", [".gz", ".bz2", ".xz"])
def test_a_cut_or_damaged_archive_is_refused_by_name(packing):
    packed = PACKERS[packing](random.Random(0).randbytes(3000).hex().encode())
    for damaged in (packed[:-300], packed[:30] + bytes(300) + packed[330:]):
        Path("log").write_bytes(damaged)
        with pytest.raises(UsageError, match="cannot read log"):
            files.read_text(Path("log"), 1 << 20)
