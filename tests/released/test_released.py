"""The notebooks of each release, unchanged, on today's library."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import rackbook
from support import ROOT, need, options

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/collectives.ipynb"))
FIRST_FORMAT = ROOT / "tests/record/formats/1"
SMALL = {  # parameters that keep a notebook short, and how many plots it draws with them
    "collectives": (options(collectives="all_reduce", sizes="4K,8K,16K", launches=2), 3),
    "compare": (options(before=FIRST_FORMAT, after=FIRST_FORMAT), 2),
    "context_parallel": (options(timing="never", batches=2), 4),
    "matmul": (options(size=64, launches=1), 0),
    "node_pairs": (options(ranks_per_node=3), 2),
    "nsight": (options(steps=3, launches=1), 2),
    "qebc": (
        options(max_rows=100, dtypes="int8", variants="accelerated", batch_sizes="1,2")
        + options(threads=1, replicas=1, launches=1),
        3,
    ),
    "serving": (options(concurrency="1,2", launches=1, rounds=1), 2),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_notebook_runs_and_draws_its_plots(tmp_path, cli, release, name):
    need(find_spec("torchrec") and find_spec("transformers"), "the extras are not installed")
    parameters, plots = SMALL[name]
    done = cli("run", release / f"{name}.ipynb", *parameters, "--out", "o").finish()
    result = rackbook.load(tmp_path / "o" / name)
    assert result.status == "passed", done.output
    assert len(result.tables["cases" if name == "compare" else "metrics"])
    report = result.folder.report.read_text()
    assert report.count("<img") >= plots
    assert 'class="said"' not in report  # no warning, such as a deprecation


def test_each_notebook_of_a_release_is_run():
    for release in RELEASES:
        assert {path.stem for path in release.glob("*.ipynb")} == SMALL.keys()
