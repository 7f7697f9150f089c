"""What the console shows of a mesh, and what its operator does there."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from harness.lab import until

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_split_model_is_shown_through_its_workers_death(
    page, photograph, say, lab, smol, tmp_path
):
    (tmp_path / "keys").write_text("open-sesame\n")
    flags = ["--model", smol, "--split", "--split-mode", "layer"]
    flags += ["--ctx-size", 512, "--parallel", 1, "--temperature", 0]
    flags += ["--admin-key-file", tmp_path / "keys"]
    head = lab.node("study", *flags, "--api-key-file", tmp_path / "keys")
    assert head.http("GET", "/console/view").status_code == 401
    page.goto(head.url)
    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator("#refusal")).to_contain_text("refused")
    photograph("locked")
    page.fill("#key", "open-sesame")
    page.press("#key", "Enter")
    expect(page.locator("#question")).to_be_focused()
    expect(page.locator("#state")).to_have_text("waiting")
    photograph("waiting")

    worker = lab.node("attic", "--join", head.token())
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#ring path")).to_have_count(2)
    expect(page.locator("#nodes li")).to_contain_text(
        [re.compile(r"study.*layers 0 to.*used"), re.compile(r"attic.*to 29.*ms over tcp")]
    )

    page.click("#example")
    expect(page.locator(".summary")).to_contain_text("from drafts")
    assert page.locator(".assistant mark").count() > 0
    expect(page.locator(".lane b")).to_have_text(["study", "attic"])
    expect(page.locator("#acceptance")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator("#active")).to_have_text("0")
    photograph("light")

    worker.signal(signal.SIGSTOP)  # so that it is sure to die with the request under way
    page.click("#clear")
    page.click("#example")
    expect(page.locator("#active")).to_have_text("1")
    worker.kill()
    expect(page.locator("#notice")).to_have_text("attic left the mesh. smol now runs on study.")
    expect(page.locator("#nodes")).not_to_contain_text("attic")
    expect(page.locator(".summary")).to_contain_text("from drafts")
    expect(page.locator("#shape")).to_contain_text(re.compile("1 node.*1 failover"))
    expect(page.locator("#ring path")).to_have_count(1)
    photograph("failed-over")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("attic left the mesh.")
    page.click("#dismiss")
    expect(page.locator("#banner")).to_be_hidden()

    head.kill()
    expect(page.locator("#state")).to_have_text("offline")
    expect(page.locator("#notice")).to_have_text(re.compile("study does not answer.*it is back"))
    say("Are you there?")
    expect(page.locator(".turn .error")).to_contain_text("The node does not answer.")
    expect(page.locator("#resume")).to_have_text("Try again")


def test_two_nodes_with_one_name_are_two(page, twins):
    twins.chat("Hello")
    page.goto(twins.url)
    expect(page.locator("#nodes b")).to_have_text(["twin", "twin"])
    ids = [node.status()["node"]["id"][:8] for node in (twins, twins.worker)]
    expect(page.locator("#nodes .tag")).to_have_text([ids[0], "head", ids[1]])
    expect(page.locator(".lane")).to_have_count(2)
    page.goto(twins.worker.url)
    expect(page.locator("#lanes")).to_have_text("The console on twin shows them.")


def test_each_node_of_a_shared_stage_has_its_share_and_its_times_and_is_missed(
    page, photograph, twins
):
    twins.chat("Hello")
    view = twins.http("GET", "/console/view").json()
    status, (model,) = view["status"], view["status"]["models"]
    status["peers"].append(status["peers"][0] | {"id": "f" * 64, "name": "attic"})
    first = model["stages"][0]
    times = {"computing_seconds": 9, "waiting_seconds": 3}
    leader = first["shares"][0] | times | {"share": 0.75, "memory": 3072}
    follower = leader | {"node": "attic", "node_id": "f" * 64, "share": 0.25, "memory": 1024}
    follower |= {"computing_seconds": 6, "waiting_seconds": 6}
    first |= {"nodes": ["twin", "attic"], "shares": [leader, follower], "memory": 4096}
    page.route("**/console/view", lambda route: route.fulfill(json=view))
    page.goto(twins.url)

    layers = f"layers 0 to {first['layer_end'] - 1}"
    roles = [f"75% of {layers}", f"25% of {layers}", f"layers {first['layer_end']} to 7"]
    expect(page.locator("#nodes .role")).to_have_text(roles)
    expect(page.locator("#nodes i")).to_have_text(["1", "1", "2"])
    expect(page.locator("#nodes small")).to_contain_text(["3.0 KiB used", "1.0 KiB used"])
    expect(page.locator("#nodes .time")).to_contain_text(
        ["9.0 s computing, 3.0 s waiting", "6.0 s computing, 6.0 s waiting"]
    )
    expect(page.locator(".lane b")).to_have_text(["twin +1", "twin"])
    expect(page.locator("#shelf")).to_contain_text("ready on twin, attic and twin")
    bands = page.locator("#ring path")
    assert [re.findall(r"A([\d.]+)", each.get_attribute("d")) for each in bands.all()] == [
        ["100", "77.5"],
        ["77.5", "70"],
        ["100", "70"],
    ]
    assert len({each.evaluate("e => getComputedStyle(e).fill") for each in bands.all()}) == 3
    photograph("shared")
    status["peers"].pop()
    expect(page.locator("#notice")).to_contain_text("attic left the mesh.")


def test_a_worker_shows_the_heads_speed_and_says_what_it_is(page, twins, hold):
    def shows(speed):
        return abs(float(page.text_content("#speed")) - speed) <= 0.5

    page.goto(twins.worker.url)
    hold.write_text("0")
    with ThreadPoolExecutor() as pool:
        try:
            for text in ("one", "two"):
                pool.submit(twins.chat, text, max_tokens=300)
            expect(page.locator("#active")).to_have_text("2")
            hold.write_text("200")
            expect(page.locator("#pace")).to_contain_text("2 answers together")
            until(lambda: shows(sum(twins.status()["models"][0]["speeds"])))
        finally:
            hold.unlink()
    expect(page.locator("#pace")).to_have_text("the latest answer")
    until(lambda: shows(twins.status()["models"][0]["latest_speed"]))


def test_the_choice_stays_while_replicas_come_and_heads_go(page, say, lab, held_env, hold):
    # So patient that a message which waited for a lost head would never be answered here.
    study = lab.node("study", "--model", "fake:first", "--failover-seconds", 3600, env=held_env)
    flags = "--model", "fake:second", "--no-load-on-request"
    attic = lab.node("attic", "--join", study.token(), *flags, env=held_env)
    attic.wait().http("POST", "/api/models", json={"model": "fake:first"}).raise_for_status()
    page.goto(study.url)
    expect(page.locator("#shape")).to_contain_text("2 replicas share the requests")
    expect(page.locator("#models option")).to_have_text(["first", "second"])
    expect(page.locator("#nodes .role")).to_have_text(["layers 0 to 7"] * 2)

    page.select_option("#models", "second")
    hold.with_name("hold-load").touch()
    attic.kill()
    for _ in ("as it happens", "and after a reload"):
        expect(page.locator("#notice")).to_contain_text("second was served by attic, which is down")
        expect(page.locator("#models")).to_have_value("second")
        page.reload()
    assert "served by attic, which is down" in lab.run("status", "--url", study.url).stdout

    attic.start(*flags, env=held_env)
    expect(page.locator("#notice")).to_contain_text("second is loading.")
    hold.with_name("hold-load").unlink()
    expect(page.locator("#state")).to_have_text("ready")
    attic.http("DELETE", "/api/models/second").raise_for_status()
    expect(page.locator("#notice")).to_contain_text("second is no longer served")
    say("Hello")
    expect(page.locator(".turn .error")).to_contain_text("There is no model 'second'")

    attic.http("POST", "/api/models", json={"model": "fake:second"}).raise_for_status()
    study.http("POST", "/api/pull", json={"model": "fake:second"}).raise_for_status()
    expect(page.locator("#state")).to_have_text("ready")
    attic.kill()
    expect(page.locator("#notice")).to_contain_text("second is not loaded. A message loads it.")
    say("Again")
    expect(page.locator(".assistant").last).not_to_be_empty()
    expect(page.locator("#notice")).to_contain_text("second now runs on study.")

    study.kill()  # Alone and with nothing of its own, it cannot say what the mesh serves.
    study.start("--no-default-model", env=held_env)
    expect(page.locator("#state")).to_have_text("joining")
    expect(page.locator("#notice")).to_have_text(re.compile("^study has not reached .* yet.$"))


def test_the_operator_loads_and_unloads_a_stored_model(
    page, photograph, say, lab, held_env, hold, tmp_path
):
    (tmp_path / "admins").write_text("root\n")
    node = lab.start(
        "a", "--no-default-model", "--admin-key-file", tmp_path / "admins", env=held_env
    )
    page.goto(node.wait().url)
    expect(page.locator("#notice")).to_contain_text("no model yet")
    pulled = lab.run("pull", "fake:org/kept", "--cache-dir", node.cache_dir, env=held_env)
    assert pulled.returncode == 0
    row, button = page.locator("#shelf li"), page.locator("#shelf button")
    expect(row).to_have_text("org/keptstored")
    expect(button).to_be_hidden()

    page.click("#operate")
    page.fill("#key", "guess")
    page.press("#key", "Enter")
    expect(page.locator("#refusal")).to_contain_text("not an admin key")
    page.fill("#key", "root")
    page.press("#key", "Enter")
    hold.with_name("hold-load").touch()
    for verb in ("Load", "Unload", "Load"):  # the first load is called off
        page.get_by_role("button", name=f"{verb} org/kept", exact=True).press("Enter")
        expect(row).to_contain_text("Fetching <b>: 25% of 4.0 MiB" if verb == "Load" else "stored")
    photograph("loading")
    hold.with_name("hold-load").unlink()
    expect(row).to_contain_text("ready on a")
    expect(button).to_be_focused()
    button.press("Enter")
    expect(page.locator("#notice")).to_have_text("org/kept is not loaded. A message loads it.")
    expect(page.locator("#trouble")).to_be_empty()
    assert node.status()["models"] == []

    say("Hello")
    expect(row).to_contain_text("unloads after 30 min unused")
    expect(page.locator(".summary")).to_contain_text("paused")
    expect(page.locator("#active")).to_have_text("0")

    # The first key shuts out whoever has none. That must not cost this tab a key, or its chat.
    for name in ("ann", "bob"):
        page.get_by_label("Name").fill(name)
        page.press("#new-key [name=name]", "Enter")
        expect(page.get_by_role("button", name=f"Revoke {name}")).to_be_visible()
    expect(page.locator(".secret small")).to_contain_text(["ann", "bob"])
    expect(page.locator(".user")).to_have_text(["Hello"])
    as_ann = {"x-api-key": page.locator(".secret code").first.text_content()}
    page.route("**/api/models/**", lambda route: route.continue_(headers=as_ann))
    button.click()
    expect(page.locator("#trouble")).to_contain_text("org/kept was not unloaded. Only the operator")


def test_an_encoder_is_not_the_first_choice_and_says_that_it_cannot_chat(page, twins):
    def with_an_encoder(route):
        view = route.fetch().json()
        models = view["status"]["models"]
        models.insert(0, models[0] | {"id": "minilm", "purpose": "embed"})
        route.fulfill(json=view)

    page.route("**/console/view", with_an_encoder)
    page.goto(twins.url)
    expect(page.locator("#models")).to_have_value("fake")
    page.select_option("#models", "minilm")
    expect(page.locator("#notice")).to_contain_text("minilm does not chat")


def test_names_stay_text(page, twins):
    def with_markup(route):
        view = route.fetch().json()
        (model,) = view["status"]["models"]
        view["status"]["node"]["name"] = model["head"] = model["stages"][0]["node"] = MARKUP
        model |= {"id": MARKUP, "state": "failed", "reason": MARKUP}
        route.fulfill(json=view)

    page.route("**/console/view", with_markup)
    page.goto(twins.url)
    for place in ("#nodes b", "#shelf b", "#notice", "#models"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    assert page.locator("img").count() == 1  # the page's own


def test_one_unload_with_a_warning_and_a_row_that_says_what_is_missing(
    page, photograph, say, lab, held_env, hold
):
    node = lab.serve("fake", "--ctx-size", 300, env=held_env)
    asked = []
    page.on("request", lambda sent: "api/models" in sent.url and asked.append(sent.method))
    page.goto(node.url)
    hold.write_text("0")
    say("Hello")
    expect(page.locator("#active")).to_have_text("1")
    page.dblclick("#shelf button")
    expect(page.locator("#shelf .error")).to_contain_text("1 request under way")
    photograph("warned")
    assert asked == []
    page.dblclick("#shelf button", delay=300)
    expect(page.locator(".turn .error")).to_be_visible()
    expect(page.locator("#state")).not_to_have_text("ready")
    assert (asked, node.status()["models"], page.text_content("#trouble")) == (["DELETE"], [], "")

    small = lab.node("small", "--no-default-model", "--max-memory", "1K", env=held_env)
    small.http("POST", "/api/pull", json={"model": "fake:large"}).raise_for_status()
    page.goto(small.url)
    page.get_by_role("button", name="Load large").click()
    expect(page.locator("#shelf li")).to_contain_text(re.compile(r"needs [\d.]+ ?\w+ more memory"))


def test_a_loss_is_told_in_a_hidden_tab_of_any_model_and_a_restart_is_no_loss(page, twins):
    view = twins.http("GET", "/console/view").json()
    status, (model,) = view["status"], view["status"]["models"]
    status["models"].append(model | {"id": "other", "stages": model["stages"][:1]})
    peers, notice = status["peers"], page.locator("#notice")

    def see(started, peers, **fields):
        view["started"], status["peers"] = started, peers
        model.update(fields)
        status["node"]["name"] += "!"
        expect(page.locator("#here")).to_have_text(f"on {status['node']['name']}")

    page.route("**/console/view", lambda route: route.fulfill(json=view))
    page.clock.install()
    page.goto(twins.url)
    see(1, peers)
    see(2, [], state="waiting")
    expect(notice).not_to_contain_text("left")
    see(2, peers, state="ready")
    expect(notice).to_be_hidden()

    page.select_option("#models", "other")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true, configurable: true })")
    view["status"]["peers"] = []
    model.update(state="loading", reason="link closed: errno 104")
    model["counters"]["failovers"] = 1
    page.clock.run_for(5000)
    expect(notice).to_have_text("twin left the mesh.")
    page.evaluate("delete document.hidden")
    page.select_option("#models", "fake")
    expect(notice).to_contain_text("fake is loading again.")
    expect(notice).not_to_contain_text("errno")
    page.clock.fast_forward("01:00:00")
    see(2, peers, state="ready")
    expect(notice).to_contain_text("twin left the mesh, and came back.")


def test_a_preset_is_chosen_like_a_model_and_shows_that_models_ring(page, say, twins):
    preset = {"model": "pirate", "from": "fake", "parameters": {"stop": [" "]}, "stream": False}
    twins.http("POST", "/api/create", json=preset).raise_for_status()
    try:
        page.goto(twins.url)
        page.select_option("#models", "pirate")
        expect(page.locator("#shelf li")).to_contain_text("presets: pirate")
        say("Hello")
        expect(page.locator(".summary")).to_contain_text("from drafts")
        assert " " not in page.text_content(".assistant")
        expect(page.locator("#models")).to_have_value("pirate")
        expect(page.locator("#ring path")).to_have_count(2)
    finally:
        twins.http("DELETE", "/api/delete", json={"model": "pirate"}).raise_for_status()
