"""A real `jupyter lab` on loopback, and Chromium to look at it."""

import os
import shutil
from pathlib import Path

import pytest

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def pytest_collection_modifyitems(items):
    """These go last: once started, Playwright keeps an event loop running in this thread."""
    items.sort(key=lambda item: item.path.is_relative_to(Path(__file__).parent))


def _cannot_run(reason):
    (pytest.fail if os.environ.get("KERNELLAB_REQUIRE_BROWSER") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def browser():
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        _cannot_run("Playwright is not installed")
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if program is None:
        _cannot_run(f"there is no browser on PATH: none of {', '.join(_BROWSERS)}")
    expect.set_options(timeout=30_000)
    loopback_only = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=program, args=loopback_only)
        yield opened
        opened.close()


@pytest.fixture(scope="session")
def server(browser, tmp_path_factory):
    from browser.lab import Server

    with Server(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture
def lab(browser, server):
    """JupyterLab in a window of its own. The test's kernels end with it."""
    from browser.lab import Lab

    with Lab(browser, server) as opened:
        yield opened
