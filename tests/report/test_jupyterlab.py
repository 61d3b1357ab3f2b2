"""Working in JupyterLab, in a real Chromium."""

import json
import re
from contextlib import suppress

import nbformat
import pytest
from playwright.sync_api import Error, expect

import rackbook
from support import COLLECTIVES, wait_until, write_notebook

LONG = {"timeout": 180_000}


class Lab:
    def __init__(self, server, page):
        self.server, self.page = server, page
        found = wait_until(lambda: re.search(r"Open (\S+:(\d+))/lab(\S+)\n", server.output))
        self.address, self.port, self.token = found.groups()
        page.set_viewport_size({"width": 1280, "height": 9000})  # cells off screen are not drawn

        def status():
            with suppress(Error):  # it binds its port and releases it once before it serves
                return page.request.get(f"{self.address}/api/contents").status

        assert wait_until(status) == 403

    def open(self, name):
        self.page.goto(f"{self.address}/lab/tree/{name}{self.token}&reset")

    def run_all(self, name=None):
        if name:
            self.open(name)
            expect(self.page.get_by_text("rackbook | Idle")).to_be_visible(**LONG)
        self.choose("Run", "Run All Cells")

    def choose(self, menu, item):
        self.page.get_by_role("menuitem", name=menu, exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()


@pytest.fixture
def lab(tmp_path, cli, page):
    write_notebook(tmp_path / "own.ipynb", "")
    elsewhere = tmp_path / ".local/share/jupyter/kernels/python3/kernel.json"
    elsewhere.parent.mkdir(parents=True)
    elsewhere.write_text('{"argv": ["false"], "display_name": "another", "language": "python"}')
    return Lab(cli("lab", env={"HOME": str(tmp_path), "SSH_CONNECTION": "set"}), page)


def results_in(folder):
    paths = folder.glob("outputs/*/*/result.json")
    return sorted((rackbook.load(path.parent) for path in paths), key=lambda it: it.started)


def test_run_all_shows_progress_and_works_twice_after_an_interrupt(tmp_path, lab, page):
    assert f"ssh -N -L {lab.port}:127.0.0.1:{lab.port} " in lab.server.output
    notebook = json.loads(COLLECTIVES.read_text())
    parameters = next(cell for cell in notebook["cells"] if cell["id"] == "parameters")
    parameters["source"].append('\ncollectives = "all_reduce"\nlaunches = 2\ndevice = "cpu"')
    # The first run continues until it is interrupted, however slow the clicks are.
    parameters["source"].append('\nimport os\nif not os.path.exists("enough"): launches = 1000')
    (tmp_path / "c.ipynb").write_text(json.dumps(notebook))

    def statuses():
        return [result.status for result in results_in(tmp_path)]

    lab.run_all("c.ipynb")
    expect(page.get_by_text(re.compile(r"left, launch [2-9] of 1000"))).to_be_visible(**LONG)
    lab.choose("Kernel", "Interrupt Kernel")
    wait_until(lambda: statuses() == ["interrupted"])
    assert not lab.server.survivors(RANK="0") + lab.server.survivors(RANK="1")
    message = page.locator(".jp-OutputArea-output", has_text="interrupted").inner_text()
    assert (len(message.strip().splitlines()), "samples" in message) == (1, True), message

    (tmp_path / "enough").touch()
    for times in (1, 2):
        lab.run_all()
        wait_until(lambda times=times: statuses() == ["interrupted"] + ["passed"] * times)
    expect(page.locator(".jp-OutputArea .answer")).to_be_visible(**LONG)
    assert page.locator(".jp-OutputArea img").count() >= 2
    assert [len(result.tables["summary"]) for result in results_in(tmp_path)[1:]] == [15, 15]


def test_one_step_leads_to_a_report_with_the_users_own_plot(tmp_path, lab, page, cli):
    cells = [
        "import rackbook, seaborn as sns\nrun = rackbook.start('own')",
        "run.add(rackbook.Finding('problem', 'slow', 'Too slow. Set `-p max_bytes=1G`.'))",
        "run.finish()",
        "sns.lineplot(x=[1, 2], y=[3, 4])",
        "run.report()",
    ]
    notebook = nbformat.read(write_notebook(tmp_path / "own.ipynb", *cells), 4)
    notebook.cells.insert(0, nbformat.v4.new_markdown_cell("# Is it slow?"))
    nbformat.write(notebook, tmp_path / "own.ipynb")

    lab.run_all("own.ipynb")
    problem = page.locator(".jp-OutputArea li.problem")
    expect(problem).to_contain_text('max_bytes = "1G"', **LONG)
    expect(problem).to_have_css("border-left-color", "rgb(179, 38, 30)")
    expect(page.locator(".jp-OutputArea .rackbook")).to_contain_text("run.report()")
    expect(page.locator(".jp-OutputArea").get_by_text("Save the notebook")).to_be_visible(**LONG)
    page.keyboard.press("Control+s")
    page.get_by_role("link", name="Open the report").click(**LONG)
    viewer = page.frame_locator(".jp-HTMLViewer:not(.lm-mod-hidden) iframe")
    expect(viewer.locator("h1")).to_have_text("Is it slow?", **LONG)
    expect(viewer.locator("img")).to_have_count(1)
    expect(viewer.locator("a[href]:visible")).to_have_count(0)
    (result,) = results_in(tmp_path)

    cli("report", result.folder.path.parent).finish(0)
    lab.open(result.folder.path.parent.relative_to(tmp_path) / "index.html")
    viewer.get_by_role("link", name="own").first.click(**LONG)
    expect(viewer.locator("h1")).to_have_text("Is it slow?", **LONG)
    # The browser's statement of the origin replaces the Referer, and never the login.
    stranger = page.context.browser.new_context().request
    url = f"{lab.address}/files/{result.folder.report.relative_to(tmp_path)}"
    assert "Is it slow?" not in stranger.get(url, headers={"Sec-Fetch-Site": "same-origin"}).text()
    assert page.request.get(url, headers={"Sec-Fetch-Site": "cross-site"}).status == 403
