"""What the docs show works."""

import json
import re
import sys

import rackbook
from rackbook.suite.outliers import standing_out
from rackbook.suite.workspace import TEMPLATE
from support import ON_PATH, ROOT, blocks, commands_in, line_with, shown, write_result

RUN_WHOLE = ("running.md", "collectives.md", "compare.md", "node_pairs.md")  # their first blocks


def test_the_commands_and_the_example_of_loading_their_result(tmp_path, spawn):
    for name in ("examples", "notebooks"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(blocks(page, "sh")[0] for page in RUN_WHOLE)
    spawn("sh", "-ec", script, env=ON_PATH).finish(0)
    (loading,) = blocks("run-folder.md", "python")
    assert "1048576" in spawn(sys.executable, "-c", loading).finish(0).output


def test_the_benchmark_of_ones_own_is_the_short_template_and_finds_a_slow_subject(tmp_path, spawn):
    cells = json.loads(TEMPLATE.read_text())["cells"]
    code = ["".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code"]
    assert blocks("your-own-benchmark.md", "python") == code
    assert "".join(code).count("\n") < 60
    spawn("sh", "-ec", *blocks("your-own-benchmark.md", "sh"), env=ON_PATH).finish(0)

    metrics = rackbook.load(tmp_path / "outputs/matmul/matmul").tables["metrics"]
    assert set(metrics["launch"]) == {0, 1, 2}
    nodes, last = [], metrics["subject"].iloc[-1]
    for node in ("a", "b", "c"):  # the same table from three nodes, with known rates
        slow = (metrics["subject"] == last) & (node == "b")
        nodes.append(write_result(node, metrics.assign(value=700 - 200 * slow.astype(int))))
        nodes[-1].point = {"node": node}
    (found,) = standing_out(nodes)
    assert (found.subjects, f"b {last}" in found.text) == (["b"], True)


def test_the_slurm_page_begins_with_the_example_settings_and_a_dry_run(tmp_path, spawn):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    spawn(*shown("slurm.md", "cp ")).finish(0)
    script = spawn(*shown("slurm.md", "--dry-run"), env=ON_PATH).finish(0).output
    assert {"#SBATCH --partition=gpu", "#SBATCH --nodes=4"} <= set(script.splitlines())


def test_an_ab_test_across_nodes_is_one_job(spawn):
    script = spawn(*shown("compare.md", "--interleave")).finish(0).output
    assert "runs: collectives-NCCL_ALGO=Ring collectives-NCCL_ALGO=Tree" in script


def test_every_command_that_is_shown_is_run_by_a_test():
    """Most need a cluster or a server, so their topic's tests run them, at a smaller size."""
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    run = {line_with(*where) for where in re.findall(r'shown\(\s*"(\S+)", "(.+?)"', tests)}
    for page in (*RUN_WHOLE, "your-own-benchmark.md"):
        run |= set(commands_in(blocks(page, "sh")[0]))
    pages = ["README.md", *(path.name for path in ROOT.glob("docs/*.md"))]
    every = commands_in("".join(block for page in pages for block in blocks(page, "sh")))
    assert set(every) - run == {"./tests/run.sh"}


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
