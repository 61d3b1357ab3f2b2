import pytest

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
