"""Keys, usage and members in the console."""

import re

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_operator_manages_keys_and_members_and_a_friend_sees_only_their_own(
    page, profile, photograph, say, lab, held_env
):
    node = lab.serve("fake", "--ctx-size", 300, env=held_env)
    page.goto(node.url)
    form, keys, members = (page.locator(each) for each in ("#new-key", "#keys", "#members"))

    def revealed(panel, meaning):
        expect(panel.locator(".secret small")).to_contain_text(meaning)
        secret = panel.locator(".secret code").text_content()
        panel.get_by_role("button", name="Done").click()
        assert secret not in page.content()
        return secret

    def add(name):
        form.get_by_label("Name").fill(name)
        form.get_by_role("button").dblclick()

    # The first key is the operator's own, so that it does not lock this tab out, or lose its chat.
    page.evaluate("sessionStorage.setItem('key', 'from an earlier mesh')")
    say("Before there were keys")
    expect(page.locator(".summary")).to_be_visible()
    expect(form.get_by_label("Admin")).to_be_checked()
    add("me")
    revealed(keys, "The key of me")
    assert node.http("GET", "/api/keys").status_code == 401
    expect(form.get_by_label("Admin")).not_to_be_checked()
    expect(page.locator(".user")).to_have_text(["Before there were keys"])
    keys.get_by_role("button", name="Revoke me").click()
    expect(keys.locator("li .error")).to_contain_text("It is the last admin key")
    add("ME")
    expect(page.locator("#keys-trouble")).to_contain_text("There is a key named 'me'")
    form.get_by_label("Tokens a day").fill("30")
    form.get_by_label("Models").fill(f"fake, {MARKUP}")
    add(MARKUP)
    key = revealed(keys, MARKUP)
    row = keys.locator("li", has_text=MARKUP)
    expect(row).to_contain_text(f"30 tokens a day · only fake and {MARKUP}")

    page.select_option("#invite [name=role]", "client")
    members.get_by_label("At once").fill("2")
    members.get_by_role("button", name="Invite").click()
    _, command, *flags = revealed(members, "new client's machine").split()
    lab.node(MARKUP, *flags, command=command)
    laptop = members.locator("li", has_text=MARKUP)
    expect(laptop).to_contain_text(re.compile("client.*connected · 2 at once"))

    friend = profile.new_page()
    friend.goto(node.url)
    friend.fill("#key", key)
    friend.press("#key", "Enter")
    say("Hello", friend)
    expect(friend.locator("#keys li")).to_have_text(re.compile(r"^<img.*1 request ·"))
    for hidden in ("#new-key", "#members", "#mesh", "#timeline"):
        expect(friend.locator(hidden)).to_be_hidden()
    say("More", friend)
    expect(friend.locator("#chat")).to_contain_text("has used its 30 tokens for today")
    expect(row).to_contain_text("1 request ·")
    assert [tab.locator("img").count() for tab in (page, friend)] == [1, 1]  # the page's own
    photograph("managing")

    for each, warning in ((row, "stops working at once"), (laptop, "shut out for good")):
        each.get_by_role("button").dblclick()
        expect(each.locator(".error")).to_contain_text(warning)
        each.get_by_role("button").click()
        expect(each.get_by_role("button")).to_have_count(0)
    expect(page.locator("#members-news")).to_have_text(f"{MARKUP} was removed.")
    expect(friend.locator("#state")).to_have_text("locked")
