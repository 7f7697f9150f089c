"""Plans for described machines, on the shapes of the models that people buy GPUs for."""

import json

import pytest

from harness import real_shapes, tiny_models, tiny_projectors
from harness.tiny_adapters import adapter
from stagemesh.placement.described import parse_machines
from stagemesh.runtime.serving.projecting import KEPT_BYTES
from stagemesh_llama.fetch import outline
from stand_in_hub import StandInHub

GIB = 1 << 30
DESK = """version = 1
rtt_ms = 0.5
mbit = 1000

[[machines]]  # the head
name = "desk"
ram = "32G"
ram_gb_s = 50
vram = "12G"
vram_gb_s = 500
shared_memory = false
"""


def machine(name, ram, vram=None, more=""):
    card = f"vram = {json.dumps(vram)}\nvram_gb_s = 900\n" if vram else ""
    return f'[[machines]]\nname = "{name}"\nram = "{ram}"\nram_gb_s = 50\n{card}{more}\n'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    shapes = {
        "8B": real_shapes.LLAMA_8B,
        "70B": real_shapes.LLAMA_70B,
        "120B": real_shapes.GPT_OSS_120B,
    }
    return {
        size: real_shapes.outline(folder / f"{size}.gguf", shape) for size, shape in shapes.items()
    }


@pytest.fixture
def ask(mesh, tmp_path):
    def ask(ref, text, *flags):
        (tmp_path / "machines.toml").write_text(text)
        return mesh("plan", ref, "--machines", tmp_path / "machines.toml", *flags)

    return ask


@pytest.fixture
def plan(ask, models):
    def plan(size, text, *flags):
        ended = ask(models[size], text, "--json", *flags)
        assert ended.code == 0, ended.err
        return json.loads(ended.out)

    return plan


def test_an_8b_model_is_wholly_on_a_12_gib_card(plan, models):
    assert models["8B"].stat().st_size == pytest.approx(4.92e9, rel=0.01)
    shown = plan("8B", DESK)
    (stage,) = shown["stages"]
    assert (stage["node"], stage["layer_start"], stage["layer_end"]) == ("desk", 0, 32)
    assert stage["gpu_layers"] == 32
    assert shown["ctx_size"] >= 16384
    assert 60 < shown["tokens_per_second"] < 90


def test_a_70b_model_is_wholly_on_two_24_gib_cards_though_one_machines_ram_holds_it(plan, models):
    assert models["70B"].stat().st_size == pytest.approx(42.5e9, rel=0.01)
    shown = plan("70B", machine("a", "64G", "24G") + machine("b", "64G", "24G"))
    assert [stage["node"] for stage in shown["stages"]] == ["a", "b"]
    assert sum(stage["gpu_layers"] for stage in shown["stages"]) == 80
    assert shown["ctx_size"] == 8192


def test_a_120b_mixture_spills_its_experts_and_keeps_its_attention_on_the_card(plan):
    (stage,) = plan("120B", machine("a", "96G", "24G"), "--ctx-size", 8192, "--parallel", 1)[
        "stages"
    ]
    assert stage["gpu_layers"] == 36
    assert 20 < stage["cpu_expert_layers"] < 28


def test_shared_memory_counts_once(ask, models):
    mac = machine("mac", "36G", "27G", "shared_memory = true")
    ended = ask(models["70B"], mac, "--ctx-size", 2048, "--parallel", 1)
    assert (ended.code, "GiB more memory" in ended.err) == (2, True)


def test_a_model_on_the_hub_is_planned_from_its_header(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "FIRST_BYTES", 1 << 20)
    shape = real_shapes.Shape(4, 1024, 32768, 8, 128, 1000)
    path = real_shapes.outline(tmp_path / "model.Q4_K_M.gguf", shape)
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        hub.publish("org/repo", {path.name: path})
        ended = ask("org/repo", DESK, "--ctx-size", 64)
    assert "4 layers in" in ended.out, ended.err
    assert not [file for file in tmp_path.glob("[hc]*/**/*") if file.stat().st_size > 1 << 20]


def test_a_draft_model_is_counted_from_its_header(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "FIRST_BYTES", 1 << 20)
    shape = real_shapes.Shape(8, 1024, 32768, 8, 128, 1000)
    large = real_shapes.outline(tmp_path / "large.gguf", shape)
    small = real_shapes.outline(tmp_path / "small.Q4_K_M.gguf", shape._replace(layers=2))
    card, flags = machine("a", "32G", "1280M"), ("--ctx-size", 64, "--parallel", 1, "--json")
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        hub.publish("org/small", {small.name: small})
        both = ask(large, card, *flags, "--speculative-draft-model", "org/small")
    alone, both = json.loads(ask(large, card, *flags).out), json.loads(both.out)
    assert "drafts on the head" in both["drafts"]
    assert both["stages"][0]["gpu_layers"] < alone["stages"][0]["gpu_layers"] == 8
    assert not [file for file in tmp_path.glob("[hc]*/**/*") if file.stat().st_size > 1 << 20]


def test_a_drafters_side_file_is_counted(ask, tmp_path):
    model = tiny_models.dense(tmp_path / "model.gguf")
    side = tiny_models.side_file(tmp_path / "side.gguf", "eagle3")
    alone, both = (
        json.loads(ask(model, DESK, "--json", *flags).out)["plan"]["stages"][0]["members"][0]
        for flags in ((), ("--speculative-draft-model", side))
    )
    assert both["memory"] > alone["memory"] + side.stat().st_size


def test_a_projector_is_counted_as_a_node_counts_it(ask, lab, tmp_path, monkeypatch):
    model, projector = tiny_projectors.two_way(tmp_path)
    sizes = "--ctx-size", 512, "--parallel", 1

    def memory(ref):
        ended = ask(ref, machine("a", "32G"), "--json", *sizes)
        assert ended.code == 0, ended.err
        return json.loads(ended.out)["plan"]["stages"][0]["members"][0]["memory"]

    served = lab.serve(model, *sizes).status()["models"][0]["stages"][0]["memory"]
    assert memory(model) == served

    monkeypatch.setattr(outline, "LATER_BYTES", projector.stat().st_size // 4)
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        hub.publish("org/repo", {path.name: path for path in (model, projector)})
        assert memory("org/repo") == served
        monkeypatch.setenv("MESH_MMPROJ", f"{hub.url}/org/repo/resolve/main/{projector.name}")
        assert memory(model) == served
    kept = [file.stat().st_size for file in tmp_path.glob("[hc]*/**/*")]
    assert projector.stat().st_size not in kept

    monkeypatch.setenv("MESH_MMPROJ", "none")
    assert memory(model) < served - KEPT_BYTES


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("version = 1", "version = 2", "reads version 1"),
        ("ram_gb_s = 50\n", "", "machines[0].ram_gb_s is missing"),
        ("vram_gb_s = 500", "vram_gb_s = nan", "vram_gb_s is nan"),
        ('"32G"', "32", "a quoted size with a unit"),
        ('"12G"', '["12G", "12"]', "a quoted size with a unit"),
        ('vram = "12G"', "", "but not its vram"),
        ("vram =", "VRAM =", "The nearest is vram"),
        ("shared_memory = false", "mbit = 10", "at the top of the file"),
        ("mbit = 1000", "wifi = true", "belongs in a machine's table"),
        ("shared_memory = false", 'wifi = "no"', "wifi must be true or false"),
        ("[[machines]]", "[machines]", "[[machines]] tables"),
        ("false\n", "false\n" + machine("Desk", "1G"), "as another's is"),
        ('"desk"', "desk", "line 6"),
        ("version = 1", 'version = "1"', "written as version = 1"),
        ("mbit = 1000", 'mbit = "1000"', "an unquoted number"),
        ("version = 1", "```toml", "in '```toml'"),
        ("mbit = ", "mbit =\N{NO-BREAK SPACE}", r"in 'mbit =\xa01000'"),
        ("false", "False", "true and false in lower case"),
        ("[[machines]]", "[[Machines]]", "The nearest is machines"),
    ],
)
def test_a_mistake_in_the_file_is_named(ask, old, new, said):
    ended = ask("unread.gguf", DESK.replace(old, new))
    assert (ended.code, said in ended.err) == (2, True), ended.err


def test_the_file_may_be_saved_on_windows_and_typed_loosely(ask, models):
    loose = "\ufeff" + DESK.replace('"12G"', '" 12 gib"').replace("\n", "\r\n\r\n")
    flags = ("--ctx-size", 64, "--parallel", 1)
    assert ask(models["8B"], loose, *flags) == ask(models["8B"], DESK, *flags)
    assert parse_machines(DESK)[0].gpus.free == (11 * GIB,)


def test_a_70b_model_is_shared_among_wired_machines(plan):
    machines = "".join(machine(name, "64G") for name in "abcd")
    shown = plan("70B", f"rtt_ms = 0.2\nmbit = 2500\n{machines}", "--ctx-size", 64, "--parallel", 1)
    assert [stage["nodes"] for stage in shown["stages"]] == [list("abcd")]
    assert shown["tokens_per_second"] > 3 * 0.7 * 50e9 / 42.5e9


def test_an_adapter_is_counted(ask, tmp_path):
    model = tiny_models.dense(tmp_path / "tiny.gguf")
    file = adapter(tmp_path / "adapter.gguf", model, rank=32)

    def memory(*flags):
        (stage,) = json.loads(ask(model, machine("a", "8G"), "--json", *flags).out)["plan"][
            "stages"
        ]
        return stage["members"][0]["memory"]

    assert memory("--lora", file) - memory() >= 0.99 * file.stat().st_size
