"""The console in a real browser. Set STAGEMESH_SCREENSHOTS to a folder to keep pictures."""

import os
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=180_000)


@contextmanager
def console():
    """A page that must raise no error, and load nothing from another site."""
    problems = []
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--disable-gpu", "--disable-quic", "--no-first-run"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        page = browser.new_page(viewport={"width": 1280, "height": 820}, device_scale_factor=1.5)
        page.set_default_timeout(180_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
    assert problems == []


def photograph(page, name):
    if folder := os.environ.get("STAGEMESH_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def test_a_split_model_is_shown_through_its_workers_death(lab, smol, tmp_path):
    (tmp_path / "keys").write_text("open-sesame\n")
    flags = ["--model", smol, "--split", "--ctx-size", 512, "--parallel", 1]
    head = lab.node("study", *flags, "--api-key-file", tmp_path / "keys")
    assert httpx.get(f"{head.url}/console/view", trust_env=False).status_code == 401
    with console() as page:
        page.goto(head.url)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#refusal")).to_contain_text("refused")
        photograph(page, "locked")
        page.fill("#key", "open-sesame")
        page.press("#key", "Enter")
        expect(page.locator("#state")).to_have_text("waiting")
        photograph(page, "waiting")

        worker = lab.node("attic", "--join", head.token())
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#ring path")).to_have_count(2)
        expect(page.locator("#nodes li")).to_contain_text(
            [re.compile(r"study.*layers 0.*used"), re.compile(r"attic.*29.*ms over tcp")]
        )

        page.click("#example")
        expect(page.locator(".summary")).to_contain_text("from drafts")
        assert page.locator(".assistant mark").count() > 0
        expect(page.locator(".lane b")).to_have_text(["study", "attic"])
        expect(page.locator("#acceptance")).to_have_text(re.compile(r"[1-9]\d*%"))
        expect(page.locator("#speed")).to_have_text(re.compile(r"\d"))
        expect(page.locator("#active")).to_have_text("0")
        photograph(page, "light")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
        photograph(page, "dark")
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        photograph(page, "phone")
        page.set_viewport_size({"width": 1280, "height": 820})

        worker.signal(signal.SIGSTOP)  # so that it is sure to die with the request under way
        page.click("#clear")
        page.click("#example")
        expect(page.locator("#active")).to_have_text("1")
        worker.kill()
        expect(page.locator("#shape")).to_contain_text("1 node")
        expect(page.locator("#nodes")).not_to_contain_text("attic")
        expect(page.locator(".summary")).to_contain_text("from drafts")
        expect(page.locator("#shape")).to_contain_text("1 failover")
        expect(page.locator("#ring path")).to_have_count(1)
        expect(page.locator("#state")).to_have_text("ready")
        photograph(page, "failed-over")
        head.kill()
        expect(page.locator("#state")).to_have_text("offline")


def test_names_and_answers_stay_text(lab, fake):
    node = lab.serve("fake", env=fake)
    answer = (
        f'data: {{"type": "Delta", "text": "🙂{MARKUP}", "drafted": 5}}\n\n'
        f'data: {{"error": {{"message": "{MARKUP}"}}}}\n\n'
    )

    def with_markup(route):
        view = route.fetch().json()
        (model,) = view["status"]["models"]
        view["status"]["node"]["name"] = model["head"] = model["stages"][0]["node"] = MARKUP
        model["progress"] = {"what": MARKUP, "done": 1 << 20, "total": 4 << 20}
        route.fulfill(json=view)

    with console() as page:
        page.route("**/console/view", with_markup)
        page.route("**/console/chat", lambda route: route.fulfill(body=answer))
        page.goto(node.url)
        expect(page.locator("#nodes b")).to_have_text(MARKUP)
        expect(page.locator("#progress")).to_have_text(f"{MARKUP}: 25% of 4.0 MiB")
        page.fill("#question", MARKUP)
        page.press("#question", "Enter")
        expect(page.locator("#transcript > *")).to_have_text([MARKUP, f"🙂{MARKUP}", MARKUP])
        expect(page.locator(".assistant mark")).to_have_text("🙂<img")
        assert page.locator("main img").count() == 0
        photograph(page, "markup")
        page.unroute_all(behavior="ignoreErrors")
