"""The console in a real browser. Set STAGEMESH_SCREENSHOTS to a folder to keep pictures."""

import json
import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.lab import Lab, install_plugin
from harness.programs import find, require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
UNUSED = [
    # These take the place of Playwright's own list. The first line keeps the browser to loopback.
    *("MediaRouter", "OptimizationHints", "NetworkTimeServiceQuerying", "PreconnectToSearch"),
    *("AimEnabled", "LensOverlay", "HttpsUpgrades", "PaintHolding", "DestroyProfileOnBrowserClose"),
    # Each profile would start two more renderers: for the toolbar, and a spare.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "WebUIReloadButton"),
    *("PreloadTopChromeWebUI", "InitialWebUI", "SpareRendererForSitePerProcess"),
]
PICTURES = os.environ.get("STAGEMESH_SCREENSHOTS")
PATIENCE_MS = 180_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """Playwright holds an event loop meanwhile, so these modules have no async tests."""
    require("chromium")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--disable-gpu", "--disable-quic", "--no-first-run"]
        arguments.append(f"--disable-features={','.join(UNUSED)}")
        yield playwright.chromium.launch(executable_path=find("chromium"), args=arguments)


@pytest.fixture
def profile(browser):
    """Tabs that share their storage. None may raise an error, or load from another site."""
    problems = []
    size = {"width": 1280, "height": 820}
    profile = browser.new_context(viewport=size, device_scale_factor=1.5 if PICTURES else 1)
    profile.set_default_timeout(PATIENCE_MS)
    profile.on("weberror", lambda raised: problems.append(raised.error))
    profile.on("dialog", problems.append)
    profile.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
    profile.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
    yield profile
    for routed in (*profile.pages, profile):
        routed.unroute_all(behavior="ignoreErrors")
    profile.close()
    assert problems == []


@pytest.fixture
def page(profile):
    return profile.new_page()


@pytest.fixture
def sent(profile):
    """The messages of each request for an answer."""
    sent = []

    def note(request):
        if request.url.endswith("/console/chat"):
            sent.append(request.post_data_json["messages"])

    profile.on("request", note)
    return sent


@pytest.fixture
def script(profile):
    def script(*deltas):
        """Has every message answered with these texts, each with its number of drafted letters."""
        timings = {"predicted_n": 9, "predicted_per_second": 1, "draft_n_accepted": 1}
        events = [{"type": "Delta", "text": text, "drafted": drafted} for text, drafted in deltas]
        events.append({"type": "Finished", "reason": "stop", "timings": timings})
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        profile.route("**/console/chat", lambda route: route.fulfill(body=body))

    return script


@pytest.fixture
def photograph(page):
    def photograph(name):
        if PICTURES:
            page.screenshot(path=Path(PICTURES, f"{name}.png"), full_page=True)

    return photograph


@pytest.fixture
def say(page):
    def say(text, page=page):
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
