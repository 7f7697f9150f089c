"""Our vectors, scores and logits against transformers'. Run by `.ci/long reference`."""

from io import BytesIO

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from plugins.llama.chains import GREEDY, Chain, resolve
from reference import checkpoints as made
from reference.texts import SCRIPTS, TEXTS, queries
from stagemesh import Pack, Window
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import refs
from stagemesh_llama.stage.survey import header_file
from stagemesh_llama.text.native import NativeText
from stagemesh_llama.vision.native import NativeProjector

torch.set_grad_enabled(False)


def load(folder, kind):
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32).eval()


class Encoder:
    """A checkpoint as it is imported by default and split in two, and as transformers runs it."""

    def __init__(self, folder, kind, store):
        model = resolve(folder, store)
        self.chain = Chain(model, [1], context=512, width=512)
        with header_file(model) as header:
            self.text = NativeText(header, None)
        self.reference = load(folder, kind)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True

    def ours(self, texts, query=None):
        inputs = self.text.encode_inputs(texts, query)
        (outcome,) = self.chain.run(Pack(0, 0, inputs))
        return np.reshape(outcome.embedding, (len(inputs), -1))

    def theirs(self, *texts):
        read = self.tokenizer.encode(*texts)
        return self.reference(
            torch.tensor([read.ids]), token_type_ids=torch.tensor([read.type_ids])
        )


def test_the_rerankers_scores_and_order(tmp_path):
    model = Encoder(made.download(made.RERANKER), "BertForSequenceClassification", tmp_path)
    awkward = [(query, [text]) for query in ("a [SEP] b", SCRIPTS["Hangul"]) for text in TEXTS]
    worst, misordered = 0, []
    for query, documents in [*queries(), *awkward]:
        ours = model.ours(documents, query)[:, 0]
        theirs = np.array([model.theirs(query, each).logits.item() for each in documents])
        worst = max(worst, np.abs(ours - theirs).max())
        if (ours.argsort() != theirs.argsort()).any():
            misordered.append(query)
    print(f" scores within {worst:.5f}, {len(misordered)} of 100 queries in another order")
    assert worst < 0.05
    assert not misordered


@pytest.mark.parametrize(
    ("repo", "mode"),
    [
        (made.MINILM, None),
        (made.MINILM, "cls_token"),
        (made.MINILM, "lasttoken"),
        ("intfloat/e5-small-v2", None),
        (made.MULTILINGUAL, None),
    ],
)
def test_vectors(tmp_path, repo, mode):
    folder = made.with_pooling(tmp_path / "model", repo, mode) if mode else made.download(repo)
    model, least = Encoder(folder, "BertModel", tmp_path / "store"), 1
    for text in TEXTS:
        (ours,), states = model.ours([text]), model.theirs(text).last_hidden_state[0].numpy()
        theirs = {None: states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[mode]
        least = min(least, ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
    print(f" least cosine {least:.7f}")
    assert least > 0.9999


def assert_same_logits(folder, kind, store, length=200):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(" ".join(SCRIPTS.values())).ids[:length]
    theirs = load(folder, kind)(torch.tensor([tokens])).logits[0].numpy()
    chain, worst = Chain(resolve(f"{folder}:F16", store), [1]), 0
    for start in range(0, length, 8):
        (ours,) = chain.logits(Window(0, 0, start, tokens[start : start + 8], 1, GREEDY))
        right = theirs[start + 7]
        worst = max(worst, np.abs(np.frombuffer(ours, np.float32) - right).max() / right.std())
    print(f" logits within {worst:.5f} of their standard deviation")
    assert worst < 0.02


@pytest.mark.parametrize(
    ("repo", "kind"),
    [(made.SMOLLM, "LlamaForCausalLM"), (made.SMOLVLM, "Idefics3ForConditionalGeneration")],
)
def test_trained_logits(tmp_path, repo, kind):
    assert_same_logits(made.download(repo), kind, tmp_path)


def rope(kind, **settings):
    scaling = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | settings
    if kind != "linear":
        scaling["original_max_position_embeddings"] = 256
    return {"rope_parameters": scaling, "max_position_embeddings": 1024}


RANDOM = {
    "plain": {},
    "tied and grouped": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 64},
    "mistral": {"kind": "MistralForCausalLM", "num_key_value_heads": 2, "sliding_window": 256},
    "linear": rope("linear"),
    "llama3": rope("llama3", low_freq_factor=2.0, high_freq_factor=8.0),
    "yarn": rope("yarn"),
    "yarn's betas": rope("yarn", beta_fast=8.0, beta_slow=2.0),
    "yarn's attention": rope("yarn", attention_factor=0.9),
    "yarn's scales": rope("yarn", mscale=0.5, mscale_all_dim=1.5),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_logits(tmp_path, name):
    config = {"kind": "LlamaForCausalLM"} | RANDOM[name]
    folder = made.random_model(tmp_path / "model", made.tokenizer_of(made.SMOLLM), **config)
    assert_same_logits(folder, config["kind"], tmp_path / "store")


@pytest.mark.parametrize("size", [(2048, 512), (300, 130)])
def test_an_images_tokens_and_rows(tmp_path, size):
    image, file = Image.new("RGB", size, "white"), BytesIO()
    ImageDraw.Draw(image).ellipse((20, 20, size[0] * 0.7, size[1] - 9), "red", "navy", 9)
    image.save(file, "PNG")
    folder = made.download(made.SMOLVLM)
    (path,) = refs.fetch(f"{folder}:MMPROJ", ModelStore(tmp_path), lambda *_: None)
    projector = NativeProjector(resolve(folder, tmp_path), str(path), "", 2)
    layout = projector.lay_out(file.getvalue())

    model = load(folder, "Idefics3ForConditionalGeneration")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    given = processor(text="<image>", images=[image], return_tensors="pt")
    place = model.config.image_token_id
    tokens = [[part] if isinstance(part, int) else [place] * part.rows for part in layout]
    assert [token for part in tokens for token in part] == given.input_ids[0].tolist()
    for tile in (0, given.pixel_values.shape[1] - 1):
        pixels = given.pixel_values[:, tile : tile + 1]
        theirs = model.get_image_features(pixels).pooler_output[0].numpy()
        ours = np.frombuffer(projector.encode(file.getvalue(), tile).rows, np.float32).reshape(
            theirs.shape
        )
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f" rows within {error:.5f} of their length")
        assert error < 0.002
