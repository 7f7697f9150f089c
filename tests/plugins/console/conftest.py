"""The console in a real browser. Set STAGEMESH_SCREENSHOTS to a folder to keep pictures."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from lab import Lab, install_plugin
from programs import find, require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE_MS = 180_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """Playwright holds an event loop meanwhile, so these modules have no async tests."""
    require("chromium")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--disable-gpu", "--disable-quic", "--no-first-run"]
        yield playwright.chromium.launch(executable_path=find("chromium"), args=arguments)


@pytest.fixture
def page(browser):
    """A page that must raise no error, and load nothing from another site."""
    problems = []
    page = browser.new_page(viewport={"width": 1280, "height": 820}, device_scale_factor=1.5)
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert problems == []


@pytest.fixture
def photograph(page):
    def photograph(name):
        if folder := os.environ.get("STAGEMESH_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)

    return photograph


@pytest.fixture
def say(page):
    def say(text):
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("#send")).to_be_enabled()
        page.fill("#question", text)
        page.press("#question", "Enter")

    return say


@pytest.fixture(scope="session")
def held_env(tmp_path_factory):
    """Variables under which a node has `held.py` as a plugin."""
    folder = tmp_path_factory.mktemp("held")
    source = Path(__file__).with_name("held.py").read_text()
    install_plugin(folder, "held", source, "held = held:plugin")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def hold(held_env):
    """The path of that plugin's file `hold`."""
    folder = Path(held_env["PYTHONPATH"])
    yield folder / "hold"
    for name in ("hold", "hold-load"):
        (folder / name).unlink(missing_ok=True)


@pytest.fixture(scope="session")
def twins(held_env, tmp_path_factory):
    """A head and its worker, which have one name. They are shared, so leave them as found."""
    flags = "--model", "fake", "--split", "--ctx-size", 2600, "--parallel", 2, "--temperature", 0
    with Lab(tmp_path_factory.mktemp("twins")) as lab:
        head = lab.node("twin", *flags, env=held_env)
        head.worker, head.lab = lab.node("twin", "--join", head.token(), env=held_env), lab
        yield head.wait()
