"""What a GGUF says of sampling and positions, and the settings that overrule it."""

import anyio
import gguf
import numpy as np
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from harness import tiny_models
from harness.parrot import Parrot, serving
from plugins.llama.chains import Chain, resolve, window
from stagemesh import Opening, Sampling, UsageError
from stagemesh.runtime.models.reach import reach_of
from stagemesh_llama.text.tokenizer import load_tokenizer

RECOMMENDED = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1, "penalty_last_n": 8}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture
def tiny(tmp_path):
    """Writes a tiny model that has these keys too."""

    def tiny(keys):
        class Writer(gguf.GGUFWriter):
            def add_architecture(self):
                super().add_architecture()
                for key, value in keys.items():
                    self.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gguf, "GGUFWriter", Writer)
            return tiny_models.sliding(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf")

    return tiny


def recommending(tiny, keys):
    return load_tokenizer(tiny({f"general.sampling.{k}": v for k, v in keys.items()}), None)


@pytest.mark.anyio
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_a_request_beats_the_settings_which_beat_the_model(tiny, route):
    parrot = Parrot("a", await anyio.to_thread.run_sync(recommending, tiny, RECOMMENDED))
    async with serving(parrot) as client:
        await client.post(route, json=HELLO)
        parrot.settings = replace(parrot.settings, temperature=0.0, top_k=5, min_p=0.1)
        await client.post(route, json=HELLO | {"top_p": None})
        await client.post(route, json=HELLO | {"temperature": 1, "top_k": 0, "top_p": 1})
    own = Sampling(temperature=0.6, top_k=20, top_p=0.95, repeat_penalty=1.1, repeat_last_n=8)
    assert [replace(job.sampling, seed=None) for job in parrot.jobs] == [
        own,
        replace(own, temperature=0, top_k=5, min_p=0.1),
        replace(own, temperature=1, top_k=0, top_p=1, min_p=0.1),
    ]


def test_a_recommendation_that_cannot_be_followed_is_logged(tiny):
    with capture_logs() as logs:
        keys = {"top_k": -1, "top_p": 7.0, "mirostat": 2, "xtc_probability": 0.5}
        assert recommending(tiny, keys).sampling == {"top_k": 0, "xtc_probability": 0.5}
    assert set(logs[0]["settings"]) == {"general.sampling.top_p", "general.sampling.mirostat"}


@pytest.mark.parametrize(
    ("settings", "before", "answer", "avoided"),
    [
        ({"repeat_penalty": 100}, [63], [], True),
        ({"repeat_penalty": 100}, [63], [0], False),
        ({"repeat_penalty": 100}, [], [64], False),
        ({"repeat_penalty": 100, "repeat_last_n": -1}, [99], [], True),
        ({"repeat_penalty": 100, "repeat_last_n": 0}, [0], [], False),
        ({"presence_penalty": 100}, [0], [], False),
        ({"presence_penalty": 100}, [], [99], True),
    ],
)
def test_each_penalty_has_its_own_window(tiny, tmp_path, settings, before, answer, avoided):
    """A number in `before` is the likeliest token, with that many others behind it."""
    chain = Chain(resolve(tiny({}), tmp_path))
    best = int(np.frombuffer(*chain.logits(window(0, 1)), "f").argmax())
    early = [token for count in before for token in (best, *[3] * count)]
    late = [token for count in answer for token in (*[best] * bool(count), *[3] * (count or 1))]
    opening = Opening(Sampling(temperature=0, seed=0, **settings), b"", late, early)
    assert (chain.run(window(0, 1, opening=opening))[0].tokens[0] != best) == avoided


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_the_rope_settings_do_what_the_models_own_keys_would(tiny, tmp_path, scaling):
    keys = {"gemma3.rope.scaling.type": scaling, "gemma3.rope.scaling.factor": 4.0}
    plain, scaled = (resolve(tiny(each), tmp_path) for each in ({}, keys))
    given = {"rope_scaling": scaling, "rope_scale": 4.0}

    def logits(model, cuts=(), **options):
        return Chain(model, cuts, **options).logits(window(0, 40))

    assert logits(plain, [2], **given) == logits(scaled) != logits(plain)
    assert logits(scaled, rope_scaling="none") == logits(plain)
    if scaling == "yarn":
        assert logits(plain, **given, yarn_orig_ctx=64) != logits(scaled)


def test_a_context_past_the_trained_one_is_warned_of_unless_it_is_scaled():
    settings = replace(Parrot.settings, ctx_size=8000)
    with capture_logs() as logs:
        assert reach_of(replace(settings, rope_scale=4), 2048) == 8192
        assert reach_of(settings, 2048) == 2048
    (warning,) = logs
    assert all(part in warning["event"] for part in ("8000", "2048", "--rope-scale 4"))
    with pytest.raises(UsageError, match="--rope-scale has no effect"):
        reach_of(replace(settings, rope_scaling="none", rope_scale=4), 2048)
