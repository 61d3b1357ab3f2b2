"""What the docs show works."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import rackbook
from rackbook.cli import commands
from rackbook.report.headlines import standing_out
from rackbook.suite.workspace import TEMPLATE, copy_notebooks
from support import ROOT, write_result

ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_commands_and_the_example_of_loading_their_result(tmp_path, spawn):
    for name in ("examples", "notebooks"):
        (tmp_path / name).symlink_to(ROOT / name)
    pages = ("running.md", "collectives.md", "compare.md")
    script = "".join(blocks(page, "sh")[0] for page in pages)
    spawn("sh", "-ec", script, env=ON_PATH).finish(0)
    (loading,) = blocks("run-folder.md", "python")
    assert "1048576" in spawn(sys.executable, "-c", loading).finish(0).output


def test_the_benchmark_of_ones_own_is_the_short_template_and_finds_a_slow_subject(tmp_path, spawn):
    cells = json.loads(TEMPLATE.read_text())["cells"]
    code = ["".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code"]
    assert blocks("your-own-benchmark.md", "python") == code
    assert "".join(code).count("\n") < 40
    spawn("sh", "-ec", *blocks("your-own-benchmark.md", "sh"), env=ON_PATH).finish(0)

    metrics = rackbook.load(tmp_path / "outputs/matmul/matmul").tables["metrics"]
    assert set(metrics["launch"]) == {0, 1, 2}
    nodes, last = [], metrics["subject"].iloc[-1]
    for node in ("a", "b", "c"):  # the same table from three nodes, with known rates
        slow = (metrics["subject"] == last) & (node == "b")
        nodes.append(write_result(node, metrics.assign(value=700 - 200 * slow.astype(int))))
        nodes[-1].point = {"node": node}
    (found,) = standing_out(nodes)
    assert found.text.startswith(f"b {last} stands out")


def shown_commands():
    for page in ("../README.md", *sorted(path.name for path in ROOT.glob("docs/*.md"))):
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["./run_all.sh"]:
                yield ["run", *(words[1:] or ["all"])]
            elif words[:2] == ["rackbook", "run"]:
                yield words[1:]


@pytest.mark.parametrize("words", list(shown_commands()), ids=" ".join)
def test_every_run_that_is_shown_passes_a_dry_run(tmp_path, words):
    """Many need a cluster or a server, so here their options and parameters are only checked."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    copy_notebooks(tmp_path / "mine")
    for name, text in {
        "lengths.csv": "length\n131072\n",
        "mine.py": "def pairs(mask, ranks): ...",
        "chats.jsonl": '{"prompt": "Hello"}',
        "tables.csv": "rows,dim\n1000,64\n",
        **dict.fromkeys(["all_reduce.log", "captures", "last-week", "artifacts"], ""),
        **dict.fromkeys(["outputs/fabric", "outputs/job-41"], ""),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = CliRunner().invoke(commands.rackbook, [*words, "--dry-run"], catch_exceptions=False)
    assert done.exit_code == 0, done.output


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, (page, anchor)
