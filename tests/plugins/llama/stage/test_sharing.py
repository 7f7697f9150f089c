"""Nodes that share a stage give the bits of one. test_architectures.py has more kinds of model."""

import os
import socket
import struct
from contextlib import closing

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from harness import real_shapes, tiny_models
from harness.crews import Team, wire_up
from plugins.llama.chains import TOKENS, Chain, resolve, window
from stagemesh import (
    Ahead,
    Fork,
    LinkError,
    Load,
    Opening,
    Sampling,
    Save,
    Share,
    SilenceError,
    StageOptions,
    Window,
    Wire,
)
from stagemesh_llama.binding import checked, library
from stagemesh_llama.stage import sharing
from stagemesh_llama.stage.survey import assess

SIZES = {"layers": 2, "width": 512, "inner": 512, "heads": 8, "head_size": 64, "vocabulary": 1001}
SHAPES = {
    "dense": real_shapes.Shape(**SIZES, cached_heads=4, attention=Type.IQ4_XS),
    "one head": real_shapes.Shape(**SIZES, cached_heads=1, forward=Type.Q3_K, finer=Type.IQ3_XXS),
    "experts": real_shapes.QWEN3_30B._replace(**SIZES, experts=16),
    "hybrid": real_shapes.QWEN35_35B._replace(**SIZES | {"layers": 4}, experts=16),
    "window": real_shapes.GPT_OSS_20B._replace(**SIZES, experts=8),
}
OPTIONS = {"context": 1024, "slots": 2, "width": 512, "drafts": True, "exact": True}
WIDTHS = 512, 1, 2, 3, 17, 64, 1, 97


def loud(path):
    """A reciter's layers add so little to its embeddings that they could hide a changed bit."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.startswith("blk.") and tensor.name.endswith("norm.weight"):
            tensor.data[...] = 40
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("shapes"), {}

    def model(name):
        if name not in made:
            made[name] = resolve(
                loud(real_shapes.reciter(folder / f"{name}.gguf", SHAPES[name])), folder
            )
        return made[name]

    return model


def every_logit(chain):
    found, start = [], 0
    for width in WIDTHS:
        chain.run(Window(0, 0, start, TOKENS[start : start + width], width))
        found += [bytes(chain.stages[-1].logits(row)) for row in range(width)]
        start += width
    assert np.isfinite(np.frombuffer(found[-1], np.float32)).all()
    return found


@pytest.mark.parametrize("name", SHAPES)
def test_uneven_shares_give_one_nodes_logits_at_every_width(models, name):
    whole = every_logit(Chain(models(name), **OPTIONS))
    crews = [(3, 2), (1, 4, 2), (5, 1, 2, 3)] + [(1,) * 8] * (name == "dense")
    for shares in crews:
        assert every_logit(Chain(models(name), shares=shares, **OPTIONS)) == whole, shares


@pytest.mark.parametrize("cache", ["q8_0", "f32"])
def test_so_do_other_caches(models, cache):
    options = OPTIONS | {"cache_type_k": cache, "cache_type_v": cache}
    chains = (Chain(models("dense"), shares=shares, **options) for shares in ((), (1, 3)))
    assert (
        len({(*chain.logits(window(0, 40)), *chain.logits(window(40, 41))) for chain in chains})
        == 1
    )


def test_upstreams_kernels_take_shares_too(models):
    checked(library().sm_use_kernels(False))
    try:
        chains = (Chain(models("experts"), shares=shares, **OPTIONS) for shares in ((), (1, 3)))
        one, two = (np.frombuffer(chain.logits(window(0, 200))[0], np.float32) for chain in chains)
    finally:
        checked(library().sm_use_kernels(True))
    assert np.linalg.norm(one - two) < 0.01 * np.linalg.norm(one)


@pytest.mark.parametrize("name", ["dense", "experts", "hybrid", "window"])
def test_a_layer_waits_four_times_and_a_follower_holds_only_its_share(models, name):
    division = assess(models(name), StageOptions(**OPTIONS)).division
    # The embeddings and the logits take one more each.
    assert sum(layer.exchanges for layer in division.layers) == 4 * len(division.layers) + 2
    assert not division.undivided
    whole = Chain(models(name), **OPTIONS).stages[0].report()
    chain = Chain(models(name), shares=(1, 1), **OPTIONS)
    follower = chain.stages[0].nodes[1].report()
    sliced = sum(slicing.size(Share((1, 1), 1)) for slicing in division.sliced.values())
    small = [
        b for b in models(name).manifest.blobs[1:] if division.needs_whole(b.name, Share((1, 1), 1))
    ]
    assert sum(follower.weight_bytes.values()) == sliced + sum(blob.size for blob in small)
    assert not any("embd" in blob.name or "_exps.weight" in blob.name for blob in small)
    assert 2 * sliced < sum(whole.weight_bytes.values())
    assert 2 * sum(follower.cache_bytes.values()) == pytest.approx(
        sum(whole.cache_bytes.values()), 0.01
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 900, "top_k": 7, "top_p": 0.9},
        {"temperature": 900, "top_k": 0},
        {"temperature": 0, "logit_bias": ((900, 1e5),)},
        {"temperature": 0, "logprobs": 3},
        {"temperature": 0, "dry_multiplier": 99, "dry_allowed_length": 0, "repeat_penalty": 9},
        {"temperature": 0, "repeat_penalty": 0.01},
        {"temperature": 900, "top_k": 7, "typical_p": 0.9, "xtc_probability": 0.5},
        {"temperature": 900, "top_k": 7, "top_n_sigma": 40, "dynatemp_range": 800},
    ],
)
def test_the_leader_draws_as_one_node_would_from_the_logits_that_it_is_sent(models, settings):
    opening = Opening(Sampling(seed=3, **settings), b"", ())
    frame = Window(0, 0, 0, [*TOKENS[:9], 700], 1, opening, ahead=Ahead(20))
    one, two = (Chain(models("dense"), shares=s, **OPTIONS).run(frame) for s in ((), (1, 1)))
    assert one == two
    assert len(one[0].tokens) == 20


@pytest.mark.parametrize("write", [tiny_models.sliding, tiny_models.hybrid_with_mtp])
def test_each_node_forks_saves_and_loads_its_share_of_a_slot(tmp_path, write):
    model = resolve(write(tmp_path / "tiny.gguf"), tmp_path)
    options = OPTIONS | {"slots": 3}
    whole, shared = Chain(model, **options), Chain(model, shares=(1, 1, 1), **options)
    for chain in whole, shared:
        chain.run(window(0, 100, checkpoint=0))
    for rank in range(3):
        (tmp_path / str(rank)).touch()
        os.truncate(tmp_path / str(rank), 1 << 26)
    (team,) = shared.stages
    assert not any(team.move(lambda _: Fork(1, 0, 100, 0)))
    assert not any(team.move(lambda rank: Save(0, 0, 100, str(tmp_path / str(rank)))))
    assert not any(team.move(lambda rank: Load(2, 0, 100, str(tmp_path / str(rank)))))
    (right,) = whole.logits(window(100, 109))
    assert shared.logits(*(window(100, 109, slot) for slot in range(3))) == [right] * 3


@pytest.fixture
def tapped(models, monkeypatch):
    """Two nodes, and the ends of their wire, between which a test carries the bytes."""
    monkeypatch.setattr(sharing, "SILENT_SECONDS", 0.2)
    options, wires, ends = StageOptions(**OPTIONS), wire_up(2), []
    for own in wires:
        ((rank, wire),) = own.items()
        wire.socket.close()
        near, far = socket.socketpair()
        own[rank] = Wire(near, wire.sending_key, wire.receiving_key)
        ends.append(far)
    model = models("dense")
    team = Team(model, range(2), options, assess(model, options).division, (1, 1), wires=wires)
    with closing(team), ends[0], ends[1]:
        yield team, *ends


def test_a_silent_peer_ends_the_wait_and_has_seen_no_token_in_the_clear(tapped):
    team, from_leader, _ = tapped
    with pytest.raises(SilenceError) as caught:
        team.run([window(0, 3)], b"")
    assert caught.value.rank == 1
    assert b"windows" not in (sent := from_leader.recv(1 << 20))
    assert len(sent) > 3 * 512 * 4
    assert "cut short" in team.nodes[0].move(Fork(1, 0, 0, 0))


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (struct.pack("I", 0xFFFFFFF0), "sent 4294967280 bytes"),
        (struct.pack("I", 3 * 256 // 32 * 36) + bytes(999), "changed on its way"),
        (b"", "closed its connection"),
    ],
)
def test_a_peers_message_is_checked_before_it_is_used(tapped, sent, cause):
    team, to_leader, _ = tapped
    to_leader.sendall(sent)
    to_leader.shutdown(socket.SHUT_WR)
    with pytest.raises(LinkError, match=cause):
        team.run([window(0, 3)], b"")
