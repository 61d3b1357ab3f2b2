"""Reports and JupyterLab in a real Chromium."""

import json
import re
from contextlib import suppress

from playwright.sync_api import Error, expect

import rackbook
from support import COLLECTIVES, nccl_log, saturating, wait_until, write_notebook

NASTY = "<script>document.title='x'<_script>$x^$=1+1"


def test_a_report_opens_offline_with_findings_first_and_text_as_text(tmp_path, cli, page):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/good.log").write_text(nccl_log(saturating(400)) * 2)
    (tmp_path / f"logs/{NASTY}.log").write_text(nccl_log(saturating(40)))
    cli("run", "collectives", "-p", "logs=logs", "--out", "o").finish(0)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.context.set_offline(True)
    page.goto((tmp_path / "o/index.html").as_uri())
    expect(page.locator("td", has_text=NASTY)).to_be_visible()
    page.get_by_role("link", name="collectives").click()
    page.wait_for_url("**/report.html")

    expect(page.locator("h1")).to_have_text("How fast are the collectives?")
    expect(page.locator(".findings li").first).to_be_in_viewport()
    expect(page.locator(".findings li").first).to_contain_text(f"slow in {NASTY}")
    expect(page.locator("main script")).to_have_count(0)
    expect(page.locator(".highlight").first).to_be_hidden()
    images = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0 && !!i.alt)")
    assert images == [True] * 3
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url for url in fetched if not url.startswith("data:")] == [
        (tmp_path / "o" / name).as_uri() for name in ("index.html", "collectives/report.html")
    ]


def test_a_long_table_stays_short_until_opened_and_sorts_by_what_figures_mean(tmp_path, cli, page):
    cell = """
import pandas as pd
from rackbook.report.display import Table
from rackbook.inputs.units import format_time
Table(pd.DataFrame({"time": [format_time(2**power) for power in range(3, 23)]}))
"""
    foreign = "from IPython.display import HTML; HTML('<script>document.title = 1</script>')"
    write_notebook(tmp_path / "own.ipynb", cell, foreign)
    cli("run", "own", "--out", "o").finish(0)
    page.goto((tmp_path / "o/own/report.html").as_uri())
    cells = page.locator(".output td:visible")
    expect(cells).to_have_count(12)
    for first in ("8.00 µs", "4.19 s"):
        page.get_by_role("button", name="time").click()
        expect(cells.first).to_have_text(first)
    page.get_by_role("button", name="Show all 20 rows").click()
    expect(cells).to_have_count(20)
    assert page.title() == "own (passed)"


def test_run_all_in_jupyterlab_shows_progress_and_works_twice_after_an_interrupt(
    tmp_path, cli, page
):
    notebook = json.loads(COLLECTIVES.read_text())
    parameters = next(cell for cell in notebook["cells"] if cell["id"] == "parameters")
    parameters["source"].append('\ncollectives = "all_reduce"\nlaunches = 2\ndevice = "cpu"')
    # The first run goes on until it is interrupted, however slow the clicks are.
    parameters["source"].append('\nimport os\nif not os.path.exists("enough"): launches = 1000')
    (tmp_path / "c.ipynb").write_text(json.dumps(notebook))
    elsewhere = tmp_path / ".local/share/jupyter/kernels/python3/kernel.json"
    elsewhere.parent.mkdir(parents=True)
    elsewhere.write_text('{"argv": ["false"], "display_name": "another", "language": "python"}')
    server = cli("lab", env={"HOME": str(tmp_path), "SSH_CONNECTION": "set"})
    address = wait_until(
        lambda: re.search(r"Open (http://127.0.0.1:(\d+)/lab)(\S+)\n", server.output)
    )
    assert f"ssh -N -L {address[2]}:127.0.0.1:{address[2]} " in server.output

    def answer():
        with suppress(Error):  # it listens on its port, and lets go, once before it serves there
            return page.request.get(f"http://127.0.0.1:{address[2]}/api/contents").status

    assert wait_until(answer) == 403
    page.set_viewport_size({"width": 1280, "height": 6000})
    page.goto(f"{address[1]}/tree/c.ipynb{address[3]}")
    expect(page.get_by_text("rackbook | Idle")).to_be_visible(timeout=180_000)

    def choose(menu, item):
        page.get_by_role("menuitem", name=menu, exact=True).click()
        page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def run_all():
        choose("Run", "Run All Cells")

    def statuses():
        results = map(
            rackbook.load, (path.parent for path in tmp_path.glob("outputs/*/*/result.json"))
        )
        return [result.status for result in sorted(results, key=lambda result: result.started)]

    run_all()
    progress = re.compile(r"left, launch \d+ of 1000, all_reduce at")
    expect(page.get_by_text(progress)).to_be_visible(timeout=180_000)
    choose("Kernel", "Interrupt Kernel")
    wait_until(lambda: statuses() == ["interrupted"])
    assert not server.survivors(RANK="0") + server.survivors(RANK="1")
    (tmp_path / "enough").touch()
    for times in (1, 2):
        run_all()
        wait_until(lambda times=times: statuses() == ["interrupted"] + ["passed"] * times)
    expect(page.locator(".jp-OutputArea img")).to_have_count(3, timeout=180_000)
    expect(page.get_by_text("These are CPU figures")).to_be_visible(timeout=180_000)
    assert all(
        len(rackbook.load(p).tables["summary"]) == 15
        for p in sorted(tmp_path.glob("outputs/*/*"))[1:]
    )
