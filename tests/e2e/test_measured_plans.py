"""Real nodes on the strict device. `measured.py` takes the same turns for much longer."""

import random
from concurrent.futures import ThreadPoolExecutor

from harness import real_shapes, strict, tiny_models
from harness.lab import until

DRAFTS = "--speculative-verify-window-min-tokens", 2


def take_turns(node, turns, words=range(tiny_models.WORDS - 1), widths=(1, 3, 20, 40, 60, 600)):
    """Four clients each add to a text of their own. Gives the answers, in order."""

    def converse(seed):
        rng, text, answers = random.Random(seed), "", []
        for _ in range(turns // 4):
            if len(text) > 1000:
                text = text[: rng.randrange(400)]
            # A byte is a token, and a tail that came before is drafted from.
            more = real_shapes.words(rng.choices(words, k=200))[: rng.choice(widths)]
            body = {"prompt": (text := text + more)[:1000], "temperature": 0, "ignore_eos": True}
            reply = node.http("POST", "/v1/completions", json=body | {"max_tokens": 12})
            assert reply.is_success, reply.text
            answers.append(reply.json())
        return answers

    with ThreadPoolExecutor(4) as clients:
        return [answer for answers in clients.map(converse, range(4)) for answer in answers]


def settle(node, *cards, processes=1):
    """Peaks count from when only stages are left on the cards. No tokenizer may be among them."""
    node.wait()
    until(lambda: all(len(card.holdings) == processes for card in cards), "idle processes to end")
    for card in cards:
        card.reset_peak()
    return node


def members(node, model):
    shown = node.http("POST", "/api/plan", json={"model": str(model)}).json()
    assert shown["running"]
    return [member for stage in shown["plan"]["stages"] for member in stage["members"]]


def test_a_card_holds_what_was_planned_through_drafts_and_prefixes(lab, tmp_path):
    model = tiny_models.hybrid_with_mtp(tmp_path / "model.gguf")
    card = strict.Card(tmp_path / "card", context=1 << 20)
    node = settle(lab.node("a", "--model", model, *DRAFTS, env=strict.environment(card)), card)
    answers = take_turns(node, 12)

    assert sum(answer["timings"]["draft_n_accepted"] for answer in answers) > 0
    assert sum(answer["timings"]["cache_n"] for answer in answers) > 0
    (member,) = members(node, model)
    assert card.peak <= member["offload"]["memory"][0] <= 1.1 * card.peak
