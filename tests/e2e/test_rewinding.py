"""Models that cannot rewind freely still draft, and reuse prefixes, with the plain answer."""

import pytest

from harness import tiny_models
from harness.lab import install_plugin
from harness.tiny_models import FIRST_WORD, WORDS

PROMPT = [1, *(FIRST_WORD + n * n % WORDS for n in range(400))]
NEXT_TURN = [*PROMPT[:-3], FIRST_WORD, FIRST_WORD + 1]

# Under these costs every draft is worth sending, however busy this machine is.
FIXED_COSTS = """
from stagemesh import hookimpl
from stagemesh.decoding.costs import Curve

Curve.__call__ = lambda self, width: 0.1 + width / 10_000
stagemesh_services = hookimpl(lambda: [])
"""


def complete(node, prompt, temperature):
    body = {"prompt": prompt, "temperature": temperature}
    body |= {"seed": 1, "max_tokens": 150, "ignore_eos": True}
    answer = node.http("POST", "/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["text"], answer["timings"]


# Each model is warm enough to surprise its drafts often, wherever the controller puts windows.
@pytest.mark.parametrize(
    ("make", "strategy", "temperature", "again"),
    [
        (tiny_models.sliding, "suffix", 1, 3),
        (tiny_models.hybrid_with_mtp, "native-mtp+suffix", 1.5, 8),
    ],
)
def test_drafts_and_checkpoints_change_nothing(lab, tmp_path, make, strategy, temperature, again):
    """`again` is how many of the first prompt's last tokens the next turn cannot reuse."""
    model = make(tmp_path / "tiny.gguf")
    plain = lab.serve(model, "--speculative-strategy", "disabled", "--no-prefix-cache")
    install_plugin(tmp_path, "fixed_costs", FIXED_COSTS, "fixed_costs = fixed_costs")
    head, _ = lab.split(model, env={"PYTHONPATH": str(tmp_path)})

    for prompt, cached in [(PROMPT, 0), (NEXT_TURN, len(PROMPT) - again)]:
        text, timings = complete(head, prompt, temperature)
        assert text == complete(plain, prompt, temperature)[0]
        assert len(set(text.split())) > 10
        assert timings["speculative_strategy"] == strategy
        assert timings["draft_n"] > timings["draft_n_accepted"] > 0
        assert timings["cache_n"] == cached
    (status,) = head.status()["models"]
    assert (status["exact"], status["counters"]["failovers"]) == (True, 0)
