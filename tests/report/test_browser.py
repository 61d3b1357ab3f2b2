"""Reports in a real Chromium."""

import shutil

from playwright.sync_api import expect

from support import nccl_log, saturating, write_notebook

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
    page.get_by_text("Headline metrics").click()
    expect(page.locator("td", has_text=NASTY)).to_be_visible()
    page.get_by_role("link", name="collectives").click()
    page.wait_for_url("**/report.html")

    expect(page.locator("h1")).to_have_text("How fast are the collectives?")
    expect(page.locator("h1 + .answer")).to_be_in_viewport()
    expect(page.locator(".findings li").first).to_contain_text(NASTY)
    expect(page.locator("main script")).to_have_count(0)
    expect(page.locator(".highlight").first).to_be_hidden()
    images = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0 && !!i.alt)")
    assert images and all(images)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url for url in fetched if not url.startswith("data:")] == [
        (tmp_path / "o" / name).as_uri() for name in ("index.html", "collectives/report.html")
    ]


def test_a_long_table_stays_short_until_opened_and_sorts_by_what_figures_mean(tmp_path, cli, page):
    cell = """
import pandas as pd
from rackbook.inputs.units import format_time
from rackbook.report import Table
Table(pd.DataFrame({"time": [2**power for power in range(3, 23)]}), formats={"time": format_time})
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


def test_at_phone_width_hidden_columns_have_a_cue_and_plots_enlarge(tmp_path, cli, page):
    cell = """
import pandas as pd, seaborn as sns, rackbook
rackbook.report.set_theme()
run = rackbook.start("own")
run.answer("It is wide.")
run.add(rackbook.Finding("info", "detail", "A detail."))
sns.lineplot(x=[1, 2], y=[3, 4])
run.save("wide", pd.DataFrame({f"column_{number}_ms": [1.5] for number in range(8)}))
"""
    write_notebook(tmp_path / "own.ipynb", cell)
    assert "A detail." not in cli("run", "own", "--out", "o").finish(0).output
    assert "A detail." in cli("status", "o", "--verbose").finish(0).output
    report = tmp_path / "o/own/report.html"
    page.goto(report.as_uri())
    expect(page.locator("h1 + .answer")).to_have_text("It is wide.")
    expect(page.get_by_text("A detail.", exact=True)).to_be_hidden()
    expect(page.locator(".cue:visible")).to_have_count(0)

    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator(".table + .cue:visible")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.locator("img").click()
    assert page.locator("img").bounding_box()["width"] > 700

    assert page.get_by_role("link", name="wide").get_attribute("href") == "tables/wide.csv"
    page.get_by_role("link", name="All results").click()
    page.wait_for_url("**/o/index.html")
    page.goto(shutil.copy(report, tmp_path / "report.html").as_uri())
    expect(page.locator("a[href]")).to_have_count(0)
