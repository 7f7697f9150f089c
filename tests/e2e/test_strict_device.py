"""Two real nodes on strict devices, of which one is wrong, one aborts, and two run short."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import strict, tiny_models
from harness.lab import Lab, until


def answer(node):
    body = {"prompt": "w1 w2 w3", "max_tokens": 150, "seed": 1, "ignore_eos": True}
    response = node.http("POST", "/v1/completions", json=body | {"temperature": 1.5})
    assert response.is_success, response.text
    return response.json()["choices"][0]["text"]


def failovers(head):
    return head.status()["models"][0]["counters"]["failovers"]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """Each test leaves less of the mesh to the next."""
    folder = tmp_path_factory.mktemp("strict")
    cards = {name: strict.Card(folder / name, 1 << 30) for name in ("a", "b")}
    bad = [strict.Card(folder / fault, fault=fault) for fault in ("wrong", "abort")]
    model = tiny_models.dense(folder / "tiny.gguf")
    with Lab(folder / "lab") as lab:
        flags = "--model", model, "--split", "--split-mode", "layer"
        flags += "--speculative-verify-window-max-tokens", 4  # or an answer may have few frames
        head = lab.node("a", *flags, env=strict.environment(*bad, cards["a"]))
        head.worker = lab.node("b", "--join", head.token(), env=strict.environment(cards["b"]))
        head.lab, head.cards, head.bad = lab, cards, bad
        head.right = answer(head.wait())
        yield head


def test_a_wrong_device_and_one_that_aborts_are_left_out_and_named(head):
    assert "Strict0 (Strict device) is left out: with f16 weights, its logits are off" in head.log()
    (line,) = re.findall(r"Strict1 \(Strict device\) is left out.*", head.log())
    assert "no kernel image is available" in line
    assert "mesh doctor --report" in line
    assert len(set(head.right.split())) > 10
    assert [card.used for card in head.bad] == [0, 0]
    assert all(card.used for card in head.cards.values())


def test_an_answer_outlives_a_worker(head):
    card, before = head.cards["b"], failovers(head)
    card.spoil("hang", after=10)
    hung = card.graphs + 10
    with ThreadPoolExecutor() as pool:
        answering = pool.submit(answer, head)
        until(lambda: card.graphs >= hung or answering.done())
        head.worker.kill()
        assert answering.result() == head.right
    assert failovers(head) == before + 1


def test_an_answer_outlives_a_fifth_of_the_cards_memory(head):
    card, before = head.cards["a"], failovers(head)
    card.shrink(card.used * 4 // 5, after=10)
    assert answer(head) == head.right
    assert failovers(head) == before + 1
    assert card.used <= card.capacity
    assert "Strict2 (Strict device) has run out, so this node lends" in head.log()
    kept = json.loads((head.state_dir / "shortages.json").read_text())
    assert kept["shortages"]["Strict2 (Strict device)"]["most"] <= card.capacity
