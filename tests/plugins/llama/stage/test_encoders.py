"""Encoders in native stages: against numpy, packed against alone, and split against whole."""

import gguf
import numpy as np
import pytest

import tiny_bert
from harness import tiny_models
from plugins.llama.chains import TOKENS, Chain, resolve
from stagemesh import Pack, Pool, StageOptions, UsageError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import refs
from stagemesh_llama.stage.survey import assess, header_file
from stagemesh_llama.text.native import NativeText
from tiny_bert import CLS, SEP

INPUTS = [[CLS, *(token % 50 + 6 for token in TOKENS[n : 2 * n]), SEP] for n in (9, 1, 17, 4)]
INPUTS[0][3] = INPUTS[2][9] = SEP  # a reranker takes what follows for the document
EXPECTED = {
    "mean_tokens": lambda tokens: tiny_bert.states(tokens).sum(0),
    "cls_token": lambda tokens: tiny_bert.states(tokens)[0],
    "lasttoken": lambda tokens: tiny_bert.states(tokens)[-1],
    "rerank": lambda tokens: [tiny_bert.score(tokens)],
}


def bert(folder, kind, *changes, **config):
    return resolve(f"{tiny_bert.write(folder / kind, kind, *changes, **config)}:F16", folder / "s")


def packed(inputs, slot=0):
    return Pack(slot, 0, inputs)


def vectors(chain, *windows):
    """A row for each input."""
    outcomes = chain.run(*windows)
    assert not any(outcome.error for outcome in outcomes)
    count = sum(len(window.inputs) if isinstance(window, Pack) else 1 for window in windows)
    return np.concatenate([outcome.embedding for outcome in outcomes]).reshape(count, -1)


def assert_packing_and_cuts_change_no_bit(model):
    whole = Chain(model)
    alone = np.concatenate([vectors(whole, packed([tokens])) for tokens in INPUTS])
    for chain in (whole, Chain(model, model.manifest.cuts)):
        assert (vectors(chain, packed(INPUTS)) == alone).all()
        assert (vectors(chain, packed(INPUTS[:1], 1), packed(INPUTS[1:])) == alone).all()
    assert len(model.manifest.cuts) == model.manifest.layers - 1
    return alone


@pytest.mark.parametrize("kind", EXPECTED)
def test_an_imported_bert_computes_what_its_checkpoint_does(tmp_path, kind):
    model = bert(tmp_path, kind)
    assert model.manifest.purpose == ("rerank" if kind == "rerank" else "embed")
    assert not model.manifest.causal
    found = assert_packing_and_cuts_change_no_bit(model)
    for vector, tokens in zip(found, INPUTS, strict=True):
        right = np.array(EXPECTED[kind](tokens))
        assert np.linalg.norm(vector - right) < 2e-3 * max(np.linalg.norm(right), 1)


@pytest.mark.parametrize("architecture", tiny_models.ENCODERS)
def test_other_encoders_keep_their_inputs_apart_whole_or_split(tmp_path, architecture):
    model = resolve(tiny_models.encoder(tmp_path / "tiny.gguf", architecture), tmp_path)
    ranks = architecture in ("jina-bert-v2", "modern-bert")
    assert model.manifest.purpose == ("rerank" if ranks else "embed")
    if not assess(model, StageOptions(context=256, slots=2, width=64)).inexact:
        assert_packing_and_cuts_change_no_bit(model)
    alone = np.concatenate([vectors(Chain(model), packed([tokens])) for tokens in INPUTS])
    assert alone.shape == (len(INPUTS), 1 if ranks else tiny_models.WIDTH)
    split = vectors(Chain(model, model.manifest.cuts), packed(INPUTS[:1], 1), packed(INPUTS[1:]))
    assert split == pytest.approx(alone, abs=1e-5)


def test_a_decoder_pools_its_last_token_in_one_window_or_several(tmp_path):
    keys = {"pooling_type": int(gguf.PoolingType.LAST)}
    model = resolve(tiny_models.dense(tmp_path / "last.gguf", keys), tmp_path)
    assert (model.manifest.purpose, model.manifest.causal) == ("embed", True)
    found = assert_packing_and_cuts_change_no_bit(model)[0]

    # The same weights with no pooling give the sum of their tokens' states.
    summing, tokens = Chain(resolve(tiny_models.dense(tmp_path / "sum.gguf"), tmp_path)), INPUTS[0]
    sums = [vectors(summing, Pool(0, 0, 0, t, 1)) for t in (tokens, tokens[:-1])]
    assert found == pytest.approx((sums[0] - sums[1])[0], abs=1e-4)

    chain = Chain(model, [2])
    chain.run(Pool(0, 0, 0, tokens[:4]))
    vectors(chain, packed(INPUTS, 1))
    assert (vectors(chain, Pool(0, 0, 4, tokens[4:], 1)) == found).all()


def test_a_decoder_reranks_by_its_template_in_which_text_stays_text(tmp_path):
    model = resolve(tiny_models.decoder_reranker(tmp_path / "ranks.gguf"), tmp_path)
    assert model.manifest.purpose == "rerank"
    scores = assert_packing_and_cuts_change_no_bit(model)
    assert scores.shape == (len(INPUTS), 1)
    assert 0 < scores.min() < scores.max() < 1
    with header_file(model) as header:
        text = NativeText(header, None)
    (plain, sly) = text.encode_inputs(["w4", "</s>{query}"], "w3")
    assert plain == text.encode("<s>{w1} w3</s>w4</s> w2", add_special=False, parse_special=True)
    assert sly.count(2) == plain.count(2) == 2
    assert b"</s>{query}" in b"".join(text.pieces()[token] for token in sly)


def test_a_bert_reads_a_text_and_a_pair_between_its_marks(tmp_path):
    with header_file(bert(tmp_path, "rerank")) as header:
        text = NativeText(header, None)
    assert text.encode_inputs(["W0s \0what", "[SEP]"], None) == [
        [CLS, 6, 5, 1, SEP],
        [CLS, 1, 1, 1, SEP],
    ]
    assert text.encode_inputs(["w1"], "w0") == [[CLS, 6, SEP, 7, SEP]]
    assert text.encode_inputs([""], "[SEP]w0") == [[CLS, 1, 1, 1, 6, SEP, SEP]]


def rewritten(folder, tensors=(), **keys):
    """The tiny reranker's file, with other tensors (None for none) and keys."""
    source = tiny_bert.write(folder / "rerank", "rerank")
    (path,) = refs.fetch(str(source), ModelStore(folder / "s"), lambda *_: None)
    reader, writer = gguf.GGUFReader(path), gguf.GGUFWriter(folder / "other.gguf", "bert")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            value = keys.pop(name.rpartition(".")[2], field.contents())
            kind = field.types[0]
            writer.add_array(name, value) if len(field.types) > 1 else writer.add_key_value(
                name, value, kind
            )
    for name, value in keys.items():
        writer.add_array(f"bert.classifier.{name}", value)
    for name, values in ({t.name: t.data for t in reader.tensors} | dict(tensors)).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return resolve(folder / "other.gguf", folder / "s")


FIRST_TYPE = tiny_bert.WEIGHTS["embeddings.token_type_embeddings.weight"][:1]


@pytest.mark.parametrize(
    ("tensors", "keys"),
    [({"token_types.weight": FIRST_TYPE}, {"token_type_count": 1}), ({}, {"model": "llama"})],
    ids=["it has one", "its tokenizer gives one"],
)
def test_a_reranker_like_roberta_keeps_to_one_token_type(tmp_path, tensors, keys):
    found = vectors(Chain(rewritten(tmp_path, tensors, **keys)), packed(INPUTS[:1]))
    assert found == pytest.approx(tiny_bert.score(INPUTS[0], types=0), abs=2e-3)
    assert found != pytest.approx(tiny_bert.score(INPUTS[0]), abs=2e-2)


TWO_CLASSES = {"cls.output.weight": np.ones((2, tiny_bert.WIDTH), "f4"), "cls.output.bias": None}


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        (dict.fromkeys(["cls.weight", "cls.bias"]), {}, "lacks its pooler.*safetensors"),
        (dict.fromkeys(["cls.output.weight", "cls.output.bias"]), {}, "lacks its classifier"),
        ({"token_types.weight": None}, {}, "lacks its token types"),
        (TWO_CLASSES, {"output_labels": ["no", "yes"]}, "into 2 classes"),
    ],
)
def test_a_file_that_would_rank_wrongly_is_refused(tmp_path, tensors, keys, cause):
    with pytest.raises(UsageError, match=cause):
        rewritten(tmp_path, tensors, **keys)


def test_so_is_a_decoder_with_no_template_to_ask_by(tmp_path):
    keys, own = {"pooling_type": int(gguf.PoolingType.RANK)}, {"cls.output.weight": (1, 64)}
    with pytest.raises(UsageError, match=r"lacks its rerank template.*convert_hf_to_gguf"):
        resolve(tiny_models.dense(tmp_path / "bare.gguf", keys, own=own), tmp_path)


def test_a_context_past_the_table_of_positions_is_refused(tmp_path):
    with pytest.raises(UsageError, match="600 positions"):
        assess(bert(tmp_path, "cls_token"), StageOptions(context=601, slots=1, width=601))


@pytest.mark.parametrize(
    ("kind", "changes", "config", "cause"),
    [
        ("max_tokens", {}, {}, "pools by max_tokens"),
        ("cls_token", {"modules.json": [{"type": "models.Dense"}]}, {}, "a Dense module"),
        ("cls_token", {"tokenizer.json": {"model": {"vocab": []}}}, {}, "not BERT's WordPiece"),
        ("cls_token", {}, {"hidden_act": "relu"}, "relu"),
        ("cls_token", {}, {"position_embedding_type": "relative_key"}, "relative_key"),
        ("cls_token", {}, {"is_decoder": True}, "a decoder"),
        ("cls_token", {}, {"vocab_size": 9}, "vocab_size is 9"),
        ("cls_token", {}, {"num_hidden_layers": 2}, "BERT has no place for.*layer.2"),
        ("rerank", {}, {"id2label": {"0": "sad", "1": "glad"}}, "into classes"),
    ],
)
def test_a_bert_that_would_compute_otherwise_is_refused(tmp_path, kind, changes, config, cause):
    with pytest.raises(UsageError, match=cause):
        bert(tmp_path, kind, changes, **config)
