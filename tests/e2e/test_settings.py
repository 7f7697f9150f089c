"""The config keys whose effect only a real process shows."""

import json

from harness.lab import MESH, Node, until

PROCESS_KEYS = [
    *("host", "port", "api_key_file", "admin_key_file", "no_auth", "allow_origin", "record"),
    *("name", "state_dir", "cache_dir", "log_format", "log_level"),
    *("alias", "default_model", "load_on_request", "keep_alive"),  # in test_everyday.py
    *("publish", "publish_model", "publish_parallel", "publish_tokens_per_day"),  # plugins/nostr
    *("public", "listing"),
]


def test_a_node_follows_its_config_file(lab, fake):
    node = Node("unused", folder := lab.folder / "configured")
    (folder / "keys").write_text("user")
    (folder / "admins").write_text("admin")
    (folder / "mesh.toml").write_text(f"""
        name = "attic"
        host = "localhost"
        port = {node.port}
        bind_ip = "127.0.0.1"
        bind_port = 0
        api_key_file = "keys"
        admin_key_file = "admins"
        allow_origin = ["http://Page.test/"]
        record = "trace.jsonl"
        state_dir = "kept"
        cache_dir = "store"
        log_format = "json"
        models = [{{model = "fake"}}]
    """)
    node.launch([*MESH, "serve"], fake | {"MESH_CONFIG": str(folder / "mesh.toml")}, detach=True)
    lab.nodes.append(node)
    node.wait()

    user, admin = ({"Authorization": f"Bearer {key}"} for key in ("user", "admin"))
    assert node.http("GET", "/api/status").status_code == 401
    status = node.http("GET", "/api/status", headers=user | {"Origin": "http://page.test"})
    assert status.json()["node"]["name"] == "attic"
    assert status.headers["access-control-allow-origin"] == "http://page.test"

    body = {"messages": [{"role": "user", "content": "remember me"}], "max_tokens": 4}
    assert node.http("POST", "/v1/chat/completions", json=body, headers=user).is_success
    until(lambda: "remember me" in (folder / "trace.jsonl").read_text(), "the trace", polls=100)

    assert node.http("DELETE", "/api/models/fake", headers=user).status_code == 403
    assert node.http("DELETE", "/api/models/fake", headers=admin).is_success
    assert (folder / "kept/node.json").exists()
    assert any((folder / "store/models").iterdir())
    assert "model ready" in [json.loads(line)["event"] for line in node.log().splitlines()]


def test_host_no_auth_and_log_level(lab, fake, tmp_path):
    config = tmp_path / "mesh.toml"
    # A name that resolves to loopback, but that the node cannot know to be loopback.
    config.write_text("host = '127.1'\nlog_level = 'error'")
    refused = lab.start("a", "--model", "fake", "--config", config, env=fake)
    assert refused.process.wait() == 2
    assert "--no-auth" in refused.log()

    config.write_text(config.read_text() + "\nno_auth = true")
    node = lab.serve("fake", "--config", config, env=fake)
    assert "model ready" not in node.log()


def test_each_model_follows_its_own_table_over_the_defaults(lab, fake, tmp_path):
    (tmp_path / "mesh.toml").write_text("""
        [defaults]
        speculative = {ngram_min = 3, ngram_max = 16}
        model_fit.prefix_cache.enabled = true

        [[models]]
        model = "fake:off"
        speculative.strategy = "disabled"
        model_fit.prefix_cache.enabled = false

        [[models]]
        model = "fake:on"
        speculative.strategy = "ngram-suffix"
    """)
    node = lab.start("a", "--config", tmp_path / "mesh.toml", env=fake).wait()
    for model, expected in (("off", False), ("on", True)):
        for _ in range(2):
            timings = node.chat("to and fro, " * 9, model=model, max_tokens=48)["timings"]
        assert [timings[key] > 0 for key in ("draft_n_accepted", "cache_n")] == [expected] * 2


def test_a_service_with_no_home_keeps_everything_where_systemd_says(lab, fake):
    node = Node("service", lab.folder)
    folders = {"STATE_DIRECTORY": str(node.state_dir), "CACHE_DIRECTORY": str(node.cache_dir)}
    flags = ["--model", "fake", "--port", node.port, "--bind-ip", "127.0.0.1", "--bind-port", 0]
    node.launch(["env", "-u", "HOME", *MESH, "serve", *flags], fake | folders, detach=True)
    lab.nodes.append(node)
    node.wait()
    assert node.token().startswith("mesh")
    assert any((node.cache_dir / "models").iterdir())
