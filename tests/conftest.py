import importlib
import os
import pkgutil
import shutil
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings

import rackbook
from support import RACKBOOK, SHARED, Command, need

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tier")


def testbed_of(item):
    return next((name for name in ("slurm", "kubernetes") if item.get_closest_marker(name)), None)


def is_quick(item):
    is_marked = item.get_closest_marker("slow") or testbed_of(item)
    return not is_marked and {"spawn", "page"}.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In parallel, the tests of a file share their fixtures, and those of a test bed share it."""
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    items.sort(key=lambda item: not testbed_of(item))  # the longest chains first
    for item in items:
        group = testbed_of(item) or f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Hypothesis draws on the constants of what is imported, so earlier tests must add nothing."""
    if os.environ.get("CI"):
        for module in pkgutil.walk_packages(rackbook.__path__, "rackbook."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in its own folder, away from the developer's settings and allocation."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rackbook.toml").touch()
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "RACKBOOK_", "KUBERNETES_")) and name != "SLURM_TESTBED_DIR":
            monkeypatch.delenv(name)


@pytest.fixture
def spawn(tmp_path):
    """Start commands in the background, and end whatever a failed test leaves of them."""
    commands = []

    def start(*command, env=None):
        commands.append(Command(command, tmp_path, env))
        return commands[-1]

    yield start
    for command in commands:
        for process in command.survivors():
            with suppress(psutil.Error):
                process.kill()
        command.process.kill()
        command.process.wait()


@pytest.fixture
def cli(spawn):
    return lambda *arguments, env=None: spawn(*RACKBOOK, *arguments, env=env)


@pytest.fixture
def page():
    """A tab of Chromium, at a laptop's width."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    need(chromium, "Chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1280, "height": 800})
        browser.close()


@pytest.fixture(scope="session")
def real_logs():
    folder = SHARED / "data" / "nccl-tests"
    need(folder.is_dir(), "the real nccl-tests logs are not beside the checkout")
    return folder
