"""Input past the limits in the docs is refused by a dry run, so before anything is started."""

import shlex

import pytest
from click.testing import CliRunner

from rackbook.cli import load_commands
from rackbook.errors import UsageError
from rackbook.serving import Sweep
from rackbook.serving.readers import formats
from rackbook.serving.readers.results import import_results


def numbers(count):
    return ",".join(str(number) for number in range(1, 4 * count, 4))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("collectives -f huge", "over 1 MiB"),
        ("collectives --expect huge", "over 1 MiB"),
        ("collectives --expect rules", "the limit is 1,000"),
        (f"collectives --sweep seed={numbers(1001)}", "the limit is 1,000"),
        (f"collectives -p sizes={numbers(1001)}", "the limit is 1,000 sizes"),
        ("collectives -p launches=1001", "1 to 1,000"),
        ("collectives -p ranks_per_node=257", "1 to 256"),
        ("collectives --slurm --nodes 16385", "1 to 16,384"),
        ("node_pairs -p message_bytes=9G", "1K to 8G"),
        (f"serving -p concurrency={numbers(101)}", "1 to 100 values"),
        ("serving -p concurrency=65537", "1 to 65,536"),
        ("serving -p requests=1000001", "1 to 1,000,000"),
        ("serving -p prompts=huge", "over 1 GiB"),
        ("qebc -p tables=huge", "over 1 MiB"),
        ("context_parallel -p documents=huge", "over 64 MiB"),
    ],
    ids=lambda text: text[:40],
)
def test_input_past_a_limit_is_refused_with_the_limit(tmp_path, arguments, said):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(1 << 40)  # which nobody could read in a test's time
    (tmp_path / "rules").write_text("".join(f"time < {number}\n" for number in range(1001)))
    words = ["run", *shlex.split(arguments), "--dry-run"]
    with pytest.raises(UsageError, match=said):
        CliRunner().invoke(load_commands(), words, catch_exceptions=False)


def test_a_result_past_its_limit_is_left_unread(tmp_path):
    with (tmp_path / "huge.json").open("w") as sparse:
        sparse.write('{"output_throughput": 1')
        sparse.truncate(formats.MAX_CHARACTERS + 1)
    with pytest.raises(UsageError, match="over 2 GiB"):
        import_results(Sweep(results="huge.json"))
