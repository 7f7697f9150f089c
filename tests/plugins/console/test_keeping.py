"""The chat that the browser keeps: through slips, reloads, other tabs, other keys and upgrades."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.lab import Lab

# The browser's storage, as that commit's console left it. Never change the file.
RELEASED = json.loads(
    (Path(__file__).parents[2] / "released/a92cca6/console-chat.json").read_text()
)
PUT = "(items) => Object.assign(localStorage, items) && null"
STORED = "({ ...localStorage })"


@pytest.fixture(scope="module")
def keyed(held_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys").write_text("alice-key\nbob-key\n")
    (folder / "admins").write_text("admin-key\n")
    flags = "--api-key-file", folder / "keys", "--admin-key-file", folder / "admins"
    with Lab(folder) as lab:
        node = lab.serve("fake", *flags, env=held_env)
        node.again = lambda: node.start("--model", "fake", *flags, env=held_env).wait()
        yield node


def enter(tab, key):
    tab.fill("#key", key)
    tab.press("#key", "Enter")
    expect(tab.locator("#gate")).to_be_hidden()


def opened(profile, node, key=None):
    tab = profile.new_page()
    tab.goto(node.url)
    if key:
        enter(tab, key)
    expect(tab.locator("#state")).to_have_text("ready")
    return tab


def asked(messages):
    return [each["content"] for each in messages if each["role"] == "user"]


def test_a_second_click_on_stop_does_nothing(page, say, sent, twins, hold):
    page.goto(twins.url)
    hold.write_text("60")
    for turn, draft in enumerate(["half a thought", ""], 1):
        say("Hello")
        expect(page.locator("#send")).to_have_text("Stop")
        page.fill("#question", draft)
        page.hover("#send")
        for count in (1, 2 if draft else 1):  # a double click, and then two slow ones
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            expect(page.locator(".summary")).to_have_text(["stopped"] * turn)
        expect(page.locator("#question")).to_have_value(draft)
    assert len(sent) == 2


def test_clear_can_be_undone_after_a_reload_and_a_new_message(
    page, photograph, say, script, sent, twins
):
    script(("Hi.", 0))
    page.goto(twins.url)
    say("Before")
    page.dblclick("#clear")
    expect(page.locator(".turn")).to_have_count(0)
    assert page.evaluate(STORED) == {}
    page.reload()
    say("After")
    expect(page.locator(".summary")).to_have_count(1)
    photograph("cleared")
    page.click("#undo")
    page.reload()
    expect(page.locator(".user")).to_have_text(["Before", "After"])
    expect(page.locator("#undo")).to_be_hidden()
    assert asked(sent[-1]) == ["After"]


def test_each_key_has_its_own_chat_and_is_not_stored(profile, say, script, sent, keyed):
    script(("Hi.", 0))
    alice = opened(profile, keyed, "alice-key")
    say("Alice's", alice)
    expect(alice.locator(".summary")).to_be_visible()
    bob = opened(profile, keyed, "bob-key")
    expect(bob.locator(".turn")).to_have_count(0)
    say("Bob's", bob)
    bob.click("#clear")
    assert asked(sent[-1]) == ["Bob's"]

    alice.click("#operate")
    enter(alice, "admin-key")
    expect(alice.locator("#operate")).to_be_hidden()
    expect(alice.locator(".user")).to_have_text(["Alice's"])
    # The name is the node's keyed digest, so not even a guess at the key can be tried against it.
    ((name, item),) = alice.evaluate(STORED).items()
    view = keyed.http("GET", "/console/view", headers={"x-api-key": "alice-key"}).json()
    assert name.split("/")[1] == view["caller"]
    assert "-key" not in name + item

    bob.evaluate("sessionStorage.setItem('key', 'revoked')")
    enter(bob, "alice-key")
    expect(bob.locator(".user")).to_have_text(["Alice's"])
    expect(bob.locator("#undo")).to_be_hidden()

    keyed.kill()
    keyed.again()
    expect(opened(profile, keyed, "alice-key").locator(".user")).to_have_text(["Alice's"])


def test_two_tabs_that_answer_at_once_keep_both_turns(profile, say, sent, twins, hold):
    def shorter(route):
        route.continue_(post_data=route.request.post_data_json | {"max_tokens": 100})

    profile.route("**/console/chat", shorter)
    first, second = opened(profile, twins), opened(profile, twins)
    hold.write_text("60")
    say("One", first)
    expect(second.locator(".pending")).to_contain_text("Another tab")
    expect(second.locator("#resume")).to_be_hidden()
    say("Two", second)
    expect(first.locator(".user")).to_have_text(["One", "Two"])
    hold.unlink()
    for tab in (first, second):
        expect(tab.locator(".summary")).to_contain_text(["100 tokens"] * 2)
    answers = first.locator(".assistant").all_text_contents()
    assert opened(profile, twins).locator(".assistant").all_text_contents() == answers
    assert asked(sent[-1]) == ["One", "Two"]

    hold.write_text("0")
    say("Three", first)
    expect(second.locator(".turn")).to_have_count(3)
    second.click("#clear")
    expect(first.locator("#send")).to_have_text("Send")
    expect(first.locator(".turn")).to_have_count(0)
    second.click("#undo")
    expect(first.locator(".user")).to_have_text(["One", "Two", "Three"])


def test_a_question_that_got_no_answer_is_still_sent(page, say, script, sent, twins, hold):
    page.goto(twins.url)
    hold.write_text("60")
    say("Reloaded in its answer")
    expect(page.locator(".assistant")).not_to_be_empty()
    begun = page.text_content(".assistant")
    page.reload()
    expect(page.locator(".assistant")).to_contain_text(begun)
    say("Reloaded before its first token")
    expect(page.locator(".pending")).to_be_visible()
    page.reload()

    failures = {
        "No node": lambda route: route.abort(),
        "Queue full": lambda route: route.fulfill(status=429),
        "No model": lambda route: route.fulfill(status=503),
    }
    for count, (question, failure) in enumerate(failures.items(), 1):
        page.route("**/console/chat", failure, times=1)
        say(question)
        expect(page.locator(".turn .error")).to_have_count(count)
    page.reload()
    notes = ["stopped"] * 3 + ["The node answered 429.", "The node answered 503."]
    expect(page.locator(".turn small")).to_have_text(notes)
    script(("Hi.", 0))
    say("Last")
    expect(page.locator(".assistant").last).to_have_text("Hi.")
    assert asked(sent[-1]) == page.locator(".user").all_text_contents()


def test_the_released_consoles_chat_opens_whole_for_the_first_key(
    page, photograph, profile, say, script, sent, keyed
):
    turns = json.loads(RELEASED["conversation"])["turns"]
    page.goto(keyed.url)
    page.evaluate(PUT, RELEASED)
    enter(page, "alice-key")
    expect(opened(profile, keyed, "bob-key").locator(".turn")).to_have_count(0)
    photograph("released")
    page.click("#clear")
    assert page.evaluate(STORED) == {}
    page.click("#undo")
    script(("Hi.", 0))
    say("Now")
    expect(page.locator(".assistant").last).to_have_text("Hi.")
    page.reload()

    expect(page.locator(".turn")).to_have_count(len(turns) + 1)
    for turn, shown in zip(turns, page.locator(".turn").all(), strict=False):
        if turn["text"]:
            shown.get_by_role("button", name="Raw").click()
        images = shown.locator("img").evaluate_all("all => all.map((each) => each.src)")
        texts = [
            shown.locator(part).text_content() for part in (".user", "details p", ".assistant")
        ]
        drafted = "".join(turn["text"][start:end] for start, end in turn["drafts"])
        assert [*texts, images] == [turn[k] for k in ("question", "reasoning", "text", "images")]
        marked = "".join(shown.locator("mark").all_text_contents())
        assert "".join(marked.split()) == "".join(drafted.split())
        assert shown.locator("small").text_content().startswith(turn["note"])
    # All but the one that was too long, and with the one that a reload had cut off.
    questions = [each if isinstance(each, str) else each[-1]["text"] for each in asked(sent[-1])]
    fitting = [turn["question"] for turn in turns if "too long" not in turn["note"]]
    assert questions == [*fitting, "Now"]
    assert len(fitting) == len(turns) - 1


def test_it_opens_in_a_full_browser_and_shows_where_the_context_ended(page, twins):
    page.goto(twins.url + "/console/icon.svg")
    page.evaluate(PUT, RELEASED)
    room = 5 * 2**20 - sum(len(name + item) for name, item in RELEASED.items())
    page.evaluate(PUT, {"x": "x" * (room - 10)})
    page.goto(twins.url)
    chat = json.loads(RELEASED["conversation"])
    expect(page.locator(".turn")).to_have_count(len(chat["turns"]))
    assert page.text_content(".edge .user") == chat["turns"][chat["first"]]["question"]


def test_what_cannot_be_read_is_named_and_left_alone(page, say, script, twins):
    script(("Hi.", 0))
    page.goto(twins.url)
    say("Hello")
    expect(page.locator(".summary")).to_be_visible()
    (item,) = page.evaluate(STORED).values()
    turn = json.loads(item) | {"id": "other"}
    assert turn["version"] == 1
    odd = {"chat//a": json.dumps(turn | {"version": 2}), "chat//b": "{", "conversation": "[]"}
    odd["chat//c"] = json.dumps(turn | {"text": None})
    page.evaluate(PUT, odd)
    page.reload()
    expect(page.locator("#unkept")).to_contain_text("cannot read 4 stored items")
    say("More")
    expect(page.locator(".summary")).to_have_count(2)
    assert odd.items() <= page.evaluate(STORED).items()
