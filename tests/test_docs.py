"""What the docs show works."""

import json
import os
import re
import sys
from pathlib import Path

import rackbook
from rackbook.report.headlines import standing_out
from rackbook.suite.workspace import TEMPLATE
from support import ROOT, write_result

ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_commands_and_the_example_of_loading_their_result(tmp_path, spawn):
    for name in ("examples", "notebooks"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(blocks("running.md", "sh")[:1] + blocks("collectives.md", "sh"))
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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            assert not anchor or f"#-{anchor}\n" in path.read_text().lower().replace(" ", "-")
