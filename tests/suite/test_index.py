"""The index and `status` of a run with many results."""

from pathlib import Path

from playwright.sync_api import expect

import rackbook
from rackbook.record.findings import NO_VERDICT
from rackbook.record.folder import Folder
from rackbook.record.result import Result


def test_among_1024_results_the_failure_and_the_problem_come_first(tmp_path, cli, page):
    for number in range(1, 1025):
        result = Result(Folder(Path(f"o/own-node{number}")), "own", "passed", answer="It is fine.")
        if number == 1016:
            result.end("failed", "its rank was killed.")
        if number == 700:
            result.add(rackbook.Finding("problem", "slow", "It is slow."))
        result.save()

    lines = cli("status", "o").finish(1).output.splitlines()
    assert len(lines) < 12
    assert "own-node1016" in lines[-2] and "own-node700" in lines[-2]
    page.goto((tmp_path / "o/index.html").as_uri())
    expect(page.locator("h1 + .answer")).to_contain_text("1 failed, 1 with problems and 1,022")
    expect(page.locator("h3")).to_contain_text(["own-node1016", "own-node700"])
    expect(page.locator("h3").last).to_be_in_viewport()


def test_an_inconclusive_result_does_not_look_passed_and_warnings_are_counted(tmp_path, cli, page):
    results = [Result(Folder(Path("o", name)), "own", "passed") for name in "ab"]
    results[0].add(rackbook.Finding("warning", NO_VERDICT, "It is too noisy to tell."))
    for result in results:
        result.save()

    cli("report", "o").finish(0)
    page.goto((tmp_path / "o/index.html").as_uri())
    expect(page.locator("h1 + .answer")).to_contain_text("1 inconclusive and 1 passed")
    expect(page.locator(".badge")).to_have_text(["inconclusive", "1 warning", "passed"])
    expect(page.locator(".badge.passed")).to_have_count(1)
