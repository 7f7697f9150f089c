"""Real coding agents read a file, edit it and run it, against a split model that follows a script.

`.ci/long agents` installs them and runs this, with their PATH in STAGEMESH_AGENTS. Each has an
empty home, and shares with the nodes a network namespace that has no route out.
"""

import json
import os
import subprocess
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest

from harness import upstream
from harness.lab import install_plugin, until
from harness.namespaces import Host

CONTEXT, WIDTH = 65536, 32
TASK = "Make greet.py greet the mesh, and run it."
RUN = "python3 greet.py"
PATCH = """*** Begin Patch
*** Update File: greet.py
@@
-print("hello " + "world")
+print("hello " + "mesh")
*** End Patch
"""
TEMPLATES = {
    "qwen": "Qwen3.5-4B",
    "harmony": "openai-gpt-oss-120b",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
}


def codex(url, model, home, file):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "stagemesh"\n\n'
        f'[model_providers.stagemesh]\nname = "stagemesh"\nbase_url = "{url}/v1"\n'
    )
    # Codex offers its custom tool, with a Lark grammar, only to models whose names it knows.
    edit = "exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}EOF"}
    steps = [
        ("exec_command", {"cmd": "cat greet.py"}),
        ("apply_patch", {"input": PATCH}) if model.startswith("gpt-") else edit,
        ("exec_command", {"cmd": RUN}),
    ]
    return ["codex", "exec", "--sandbox", "workspace-write", TASK], {}, steps


def claude(url, model, home, file):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"}
    steps = [
        ("Read", {"file_path": file}),
        ("Edit", {"file_path": file, "old_string": "world", "new_string": "mesh"}),
        ("Bash", {"command": RUN}),
    ]
    command = ["claude", "-p", TASK, "--model", model, "--allowedTools", "Read,Edit,Bash"]
    return command, variables, steps


def opencode(url, model, home, file):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {model: {}},
    }
    config = {"model": f"stagemesh/{model}", "provider": {"stagemesh": provider}}
    (home / ".config/opencode").mkdir(parents=True)
    (home / ".config/opencode/opencode.json").write_text(json.dumps(config))
    steps = [
        ("read", {"filePath": file}),
        ("edit", {"filePath": file, "oldString": "world", "newString": "mesh"}),
        ("bash", {"command": RUN}),
    ]
    return ["opencode", "run", TASK], {}, steps


def pi(url, model, home, file):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none"}
    config = {"providers": {"stagemesh": provider | {"models": [{"id": model}]}}}
    (home / ".pi/agent").mkdir(parents=True)
    (home / ".pi/agent/models.json").write_text(json.dumps(config))
    steps = [
        ("read", {"path": file}),
        ("edit", {"path": file, "edits": [{"oldText": "world", "newText": "mesh"}]}),
        ("bash", {"command": RUN}),
    ]
    return ["pi", "--model", f"stagemesh/{model}", "-p", TASK], {}, steps


@pytest.fixture(scope="session")
def weights(smol, tmp_path_factory):
    """Two thin random layers under a real vocabulary, so that a long prompt takes seconds."""
    path = tmp_path_factory.mktemp("weights") / "thin.gguf"
    writer, fields = gguf.GGUFWriter(path, "llama"), gguf.GGUFReader(smol).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_block_count(2)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd": (len(fields["tokenizer.ggml.tokens"].data), WIDTH)}
    shapes["output_norm"] = (WIDTH,)
    for layer in range(2):
        shapes |= {f"blk.{layer}.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
        parts = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
        shapes |= {f"blk.{layer}.{name}": (WIDTH, WIDTH) for name in parts}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.standard_normal(shape, np.float32) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def host():
    host = Host(["unshare", "-rn"])
    yield host
    host.keeper.communicate()


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize(
    ("agent", "model"),
    [(codex, "local"), (codex, "gpt-5.5"), (claude, "local"), (opencode, "local"), (pi, "local")],
)
def test_the_task_is_done_and_each_prompt_is_reused(
    agent, model, form, weights, host, lab, tmp_path
):
    home, project, script = (tmp_path / name for name in ("home", "project", "script"))
    for folder in (home, project, script):
        folder.mkdir()
    subprocess.run(["git", "init", "--quiet", project], check=True)
    (file := project / "greet.py").write_text('print("hello " + "world")\n')
    (ref := tmp_path / f"{model}.gguf").symlink_to(weights)
    source = Path(__file__).with_name("scripted.py").read_text()
    install_plugin(script, "scripted", source, "scripted = scripted")
    head, _ = lab.split(
        ref,
        *("--ctx-size", CONTEXT, "--parallel", 2, "--speculative-strategy", "suffix"),
        *("--chat-template-file", upstream.template(TEMPLATES[form])),
        prefix=host.prefix,
        env={"PYTHONPATH": str(script), "SCRIPT_FOLDER": str(script)},
    )

    command, variables, steps = agent(head.url, model, home, str(file))
    (script / "script.json").write_text(json.dumps({"format": form, "steps": steps}))
    ran = subprocess.run(
        [*host.prefix, *command],
        cwd=project,
        env={
            "HOME": str(home),
            "PATH": f"{os.environ['STAGEMESH_AGENTS']}:/usr/bin:/bin",
            **variables,
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert (ran.returncode, "The task is done." in ran.stdout) == (0, True), ran.stdout + ran.stderr
    turns = lines_of(script / "turns.jsonl")
    read, _, output = turns[-1]["results"]
    assert ('"world"' in read, "hello mesh" in output) == (True, True), turns[-1]

    def timings():
        ended = [each["timings"] for each in lines_of(script / "ended.jsonl") if each["timings"]]
        by_length = {each["prompt_n"] + each["cache_n"]: each for each in ended}
        found = [by_length.get(turn["tokens"]) for turn in turns]
        return all(found) and found

    timed = until(timings, "every turn to be recorded", polls=100)
    reused = [b["cache_n"] / (a["prompt_n"] + a["cache_n"]) for a, b in pairwise(timed)]
    accepted = sum(each["draft_n_accepted"] for each in timed)
    print(
        f"\n{agent.__name__} as {model}, {TEMPLATES[form]}: {len(turns)} turns from "
        f"{turns[0]['tokens']} tokens, at least {min(reused):.1%} reused, {accepted} drafts right"
    )
    assert len(turns) == len(steps) + 1
    assert min(reused) >= 0.9
    assert accepted
