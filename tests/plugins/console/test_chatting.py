"""The console's chat."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "<script>alert(1)</script>",
    "a <code><svg onload=alert(1)></code>",
    "[click](javascript:alert(1)) [here](/api/status)",
    "![picture](https://example.org/a.png)",
]
CODE = 'if a < b:\n    print("🙂 &amp; <b>")'
ANSWER = f"""## Use **this**

```python
{CODE}
```

3. `one`
4. [two](https://example.org/)

| a | b |
|---|--:|
| 1 | 2 |
"""
AT_THE_END = """() => {
  const { scrollHeight, scrollTop, clientHeight } = document.getElementById("transcript");
  return scrollHeight > 2 * clientHeight && scrollHeight - scrollTop - clientHeight < 2;
}"""


def test_markdown_is_rendered_with_its_drafts_marked_and_its_code_copied(page, script, say, twins):
    before, drafted, after = ANSWER.partition('b:\n    print("🙂 &amp;')
    script((before, 0), (drafted + after, len(drafted)))
    page.goto(twins.url)
    say("**mine**")
    expect(page.locator(".assistant h2 strong")).to_have_text("this")
    assert page.text_content(".user") == "**mine**"
    assert page.text_content(".assistant pre") == CODE + "\n"
    assert page.locator(".assistant mark").all_text_contents() == drafted.split("\n")
    expect(page.locator(".assistant ol[start='3'] code")).to_have_text("one")
    expect(page.locator(".assistant td[align=right]")).to_have_text("2")
    page.click(".code .copy")
    page.press("#question", "ControlOrMeta+v")
    expect(page.locator("#question")).to_have_value(CODE)


def test_code_with_no_fences_keeps_its_indentation(page, script, say, twins):
    script((f"Like *so*:\n\n{CODE}", 0))
    page.goto(twins.url)
    say("Code")
    expect(page.locator(".assistant p em")).to_have_text("so")
    assert page.text_content(".assistant pre") == CODE + "\n"


def test_an_answer_never_runs_as_code_or_fetches_anything(page, script, say, twins):
    script(("\n\n".join(HOSTILE), 0))
    page.goto(twins.url)
    say(HOSTILE[0])
    expect(page.locator(".assistant p")).to_have_text([*HOSTILE[:4], "picture"])
    tags = page.locator(".turn *").evaluate_all("all => all.map((each) => each.localName)")
    assert set(tags) == {"p", "a", "div", "small", "details", "summary", "button"}
    links = page.locator(".assistant a").evaluate_all("all => all.map((each) => each.href)")
    assert links == ["https://example.org/a.png"]


def test_a_long_prompt_shows_its_progress_and_stays_if_it_is_stopped(
    page, photograph, say, sent, twins, hold
):
    page.goto(twins.worker.url)
    hold.write_text("1000")
    say(message := "word " * 450)
    expect(page.locator(".turn .transfer")).to_have_text(
        re.compile(r"Reading the prompt: [1-9]\d?% of 2,268 tokens")
    )
    photograph("reading")
    page.click("#send")
    hold.unlink()
    expect(page.locator(".summary")).to_have_text("stopped")
    page.reload()
    expect(page.locator(".user")).to_have_text(message)
    say("And?")
    expect(page.locator(".summary").nth(1)).to_contain_text("the context is full")
    assert [each["content"] for each in sent[-1]] == [message, "And?"]


def test_an_endless_answer_pauses_and_a_full_context_is_not_the_end(page, script, say, sent, twins):
    page.goto(twins.url)
    say("Hello")
    expect(page.locator(".summary")).to_have_text(re.compile("1,024 tokens.*paused"))
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".summary")).to_contain_text("paused")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".summary")).to_contain_text("the context is full")
    # The node's own --temperature 0 was followed, and the pauses changed nothing.
    whole = twins.chat("Hello", max_tokens=1024)["choices"][0]["message"]["content"]
    assert sent[1][-1] == {"role": "assistant", "content": whole, "reasoning": ""}

    say("Something else")
    expect(page.locator(".summary").nth(1)).to_contain_text("paused")
    assert sent[-1] == [{"role": "user", "content": "Something else"}]
    expect(page.locator(".edge .user")).to_have_text("Something else")

    say("too long " * 400)
    expect(page.locator(".turn .error")).to_contain_text("too long")
    expect(page.locator(".turn .error")).to_contain_text("Later messages go without this one.")
    expect(page.locator("#question")).to_have_value("too long " * 400)
    script(("Fine.", 0))
    say("Shorter")
    expect(page.locator(".assistant").last).to_have_text("Fine.")
    assert [each["content"] for each in sent[-1][::2]] == ["Something else", "Shorter"]


def test_a_model_with_no_sampling_of_its_own_is_not_greedy(page, say, lab, held_env):
    page.goto(lab.serve("fake", "--ctx-size", 300, env=held_env).url)
    answers = set()
    for _ in range(2):
        say("Hello")
        expect(page.locator(".summary")).to_contain_text("from drafts")
        answers.add(page.text_content(".assistant"))
        page.click("#clear")
    assert len(answers) == 2


def test_the_chat_is_kept_until_it_is_cleared(page, script, say, sent, twins):
    script(("Hi there.", 2))
    page.goto(twins.url)
    say("Hello")
    expect(page.locator(".summary")).to_be_visible()
    page.reload()
    expect(page.locator(".assistant mark")).to_have_text("Hi")
    say("More")
    expect(page.locator(".summary")).to_have_count(2)
    assert [each["content"] for each in sent[-1]] == ["Hello", "Hi there.", "More"]
    page.click("#clear")
    page.reload()
    expect(page.locator("#example")).to_be_visible()

    page.evaluate("localStorage.setItem('other', 'x'.repeat(5 * 2 ** 20 - 100))")
    say("No room for this")
    expect(page.locator("#unkept")).to_contain_text("a reload will lose")
    expect(page.locator(".assistant")).to_have_text("Hi there.")
    page.click("#clear")
    page.click("#undo")
    expect(page.locator(".user")).to_have_text("No room for this")


def test_the_view_follows_the_answer_unless_the_user_has_scrolled_up(page, say, twins, hold):
    page.goto(twins.url)
    hold.write_text("900")
    say("line\n" * 100)
    expect(page.locator(".assistant")).to_have_text(re.compile(".{200}", re.DOTALL))
    page.fill("#question", "a box\nthat grows\n" * 20)
    page.wait_for_function(AT_THE_END)

    page.evaluate("document.getElementById('transcript').scrollTop = 100")
    hold.unlink()
    expect(page.locator(".summary")).to_contain_text("paused")
    assert page.evaluate("document.getElementById('transcript').scrollTop") == 100


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (320, "dark")])
def test_it_meets_wcag_aa_and_needs_no_mouse(page, script, photograph, twins, width, theme):
    name = "bartowski/Qwen2.5-Coder-7B-Instruct"

    def with_trouble(route):
        view = route.fetch().json()
        view["status"]["models"][0] |= {"id": name, "state": "waiting"}
        route.fulfill(json=view)

    def tab_to(target):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("(target) => document.activeElement.matches(target)", target):
                return
        raise AssertionError(f"the keyboard does not reach {target}")

    def violations():
        tags = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]
        found = Axe().run(page, options={"runOnly": tags}).response["violations"]
        return [(rule["id"], node["failureSummary"]) for rule in found for node in rule["nodes"]]

    page.set_viewport_size({"width": width, "height": 740})
    page.emulate_media(color_scheme=theme)
    script((ANSWER, len(ANSWER)))
    page.goto(twins.url)
    expect(page.locator("#state")).to_have_text("ready")
    for button in ("#example", "#clear", "#undo", "#clear", "#example"):
        tab_to(button)
        page.keyboard.press("Enter")
        expect(page.locator("#question")).to_be_focused()
        expect(page.locator("#send")).to_have_text("Send")
    tab_to(".copy")
    assert violations() == []

    page.route("**/console/view", with_trouble)
    page.select_option("#models", name)
    expect(page.locator("#state")).to_have_text("waiting")
    photograph(theme)
    assert violations() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#models").bounding_box()["width"] >= 290
