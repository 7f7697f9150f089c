"""Our token ids against those of each model's tokenizer.json. Run by `.ci/long reference`."""

from functools import partial

import pytest
from tokenizers import Tokenizer

from plugins.llama.chains import resolve
from reference import checkpoints as made
from reference.texts import TEXTS, every_character, mixtures
from stagemesh_llama.stage.survey import header_file
from stagemesh_llama.text.native import NativeText

CASED = "google-bert/bert-base-cased"
KINDS = {
    "uncased": lambda _: made.download(made.MINILM),
    "cased": partial(made.bert, repo=CASED),
    "multilingual": partial(made.bert, repo=made.MULTILINGUAL),
    "lowered with accents": partial(made.bert, repo=made.MULTILINGUAL, strip_accents=False),
    "cased without accents": partial(
        made.bert, repo=made.MULTILINGUAL, lowercase=False, strip_accents=True
    ),
    "uncleaned": partial(
        made.bert, repo=made.MULTILINGUAL, clean_text=False, handle_chinese_chars=False, longest=9
    ),
    "word pieces with added tokens": partial(made.bert, repo=made.MINILM, added=True),
    "smollm": lambda _: made.download(made.SMOLLM),
    "smolvlm": lambda _: made.download(made.SMOLVLM),
    "gpt-2": lambda to: made.random_model(
        to, made.with_added(made.tokenizer_of("openai-community/gpt2"))
    ),
    "llama 3": partial(made.llama3, ignore_merges=True),
    "llama 3 by merges alone": partial(made.llama3, ignore_merges=False),
    "llama 2": partial(made.sentencepiece, scheme=None),
    "mistral": partial(made.sentencepiece, scheme="first", added=True),
    "a space always": partial(made.sentencepiece, scheme="always", added=True, merges_by_id=True),
    "a space never": partial(made.sentencepiece, scheme="never"),
}


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tokens")
    folder = KINDS[request.param](scratch / "checkpoint")
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_truncation()
    theirs.no_padding()
    with header_file(resolve(f"{folder}:F16", scratch / "store")) as header:
        return NativeText(header, None), theirs


def assert_same_ids(both, texts, controls):
    ours, theirs = both
    theirs.encode_special_tokens = not controls
    count, wrong = 0, []
    for text in texts:
        found = ours.encode(text, add_special=True, parse_special=controls)
        right = theirs.encode(text).ids
        count += len(right)
        if found != right:
            at = next(n for n in range(len(right) + 1) if found[n : n + 1] != right[n : n + 1])
            near = [ids[max(at - 2, 0) : at + 4] for ids in (found, right)]
            wrong.append((text[:40], *([*map(theirs.id_to_token, ids)] for ids in near)))
    print(f" {count:,} ids")
    assert not wrong, f"{len(wrong)} texts differ:\n" + "\n".join(map(repr, wrong[:12]))


@pytest.mark.parametrize("controls", [False, True], ids=["as text", "as a prompt"])
def test_scripts_and_awkward_text(both, controls):
    assert_same_ids(both, [*TEXTS, *mixtures(2000)], controls)


def test_every_character(both):
    assert_same_ids(both, every_character(), controls=False)
