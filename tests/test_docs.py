"""What the docs show works."""

import os
import re
import sys
from pathlib import Path

import rackbook
from support import ROOT, write_notebook


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_commands_and_the_example_of_loading_their_result(tmp_path, spawn):
    for name in ("examples", "notebooks"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(blocks("running.md", "sh")[:1] + blocks("collectives.md", "sh"))
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    spawn("sh", "-ec", script, env=path).finish(0)
    (loading,) = blocks("run-folder.md", "python")
    assert "1048576" in spawn(sys.executable, "-c", loading).finish(0).output


def test_the_notebook_of_ones_own(tmp_path, cli):
    write_notebook(tmp_path / "matmul.ipynb", *blocks("architecture.md", "python"))
    cli("run", "matmul.ipynb", "--out", "o").finish(0)
    metrics = rackbook.load(tmp_path / "o/matmul").tables["metrics"]
    assert (set(metrics["launch"]), (metrics["value"] > 0).all()) == ({0, 1, 2}, True)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            assert not anchor or f"#-{anchor}\n" in path.read_text().lower().replace(" ", "-")
