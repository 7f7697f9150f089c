import json

import gguf
import openai
import pytest

from harness import tiny_models
from harness.parrot import Parrot
from stagemesh_llama.text.tokenizer import load_tokenizer

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
GAP = {"input_prefix": "a=(", "input_suffix": ")"}


@pytest.fixture
def parrot(request, tmp_path):
    marks = getattr(request, "param", MARKS)
    writer = gguf.GGUFWriter(tmp_path / "coder.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tiny_models.TOKENS[: tiny_models.FIRST_WORD], "▁", *marks])
    writer.add_token_types([2, 3, 3, *[6] * 256, 1, *[3] * len(marks)])
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Parrot("1,\n  2,\n 3,\n4", load_tokenizer(tmp_path / "coder.gguf", None), window=2)


async def test_a_suffix_asks_for_the_middle_and_stays_text(client, parrot):
    answer = await client.completions.create(model="parrot", prompt="a=(", suffix=MARKS[2])
    assert answer.choices[0].text == parrot.says
    assert parrot.prompt() == "<s><|fim_prefix|>a=(<|fim_suffix|><|fim_middle|><|fim_middle|>"
    assert list(parrot.jobs[0].prompt).count(parrot.jobs[0].prompt[-1]) == 1


@pytest.mark.parametrize(
    ("parrot", "opening"),
    [
        (MARKS, "\n\n--- snippet ---\n\nb=1"),
        (
            [*MARKS, "<|repo_name|>", "<|file_sep|>"],
            "<|repo_name|>myproject\n<|file_sep|>b.py\nb=1<|file_sep|>filename\n",
        ),
    ],
    indirect=["parrot"],
)
async def test_other_files_come_first(http, parrot, opening):
    body = GAP | {"prompt": "0,", "input_extra": [{"filename": "b.py", "text": "b=1"}]}
    answer = (await http.post("/infill", json=body)).json()
    assert parrot.prompt() == f"{opening}<s><|fim_prefix|>a=(0,<|fim_suffix|>)<|fim_middle|>"
    assert (answer["content"], answer["stop_type"]) == (parrot.says, "eos")
    assert answer["tokens_evaluated"] == len(parrot.jobs[0].prompt)


@pytest.mark.parametrize(
    ("fields", "content", "ending"),
    [
        ({"stop": ["2"]}, "1,\n  ", "word"),
        ({"n_predict": 2}, "1,", "limit"),
        ({"n_predict": 0}, "", "limit"),
        ({"n_indent": 1}, "1,\n  2,\n 3,\n", "limit"),
        ({"n_indent": 2}, "1,\n  2,\n ", "limit"),
        ({"t_max_predict_ms": 1e-6}, "1,\n", "limit"),
    ],
)
async def test_it_ends_at_the_same_place_streamed_and_whole(http, parrot, fields, content, ending):
    parrot.pause = 0.005
    whole = (await http.post("/infill", json=GAP | fields)).json()
    stream = (await http.post("/infill", json=GAP | fields | {"stream": True})).text
    events = [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-1]]
    assert (whole["content"], whole["stop_type"]) == (content, ending)
    assert ("".join(each["content"] for each in events), events[-1]["stop"]) == (content, True)


async def test_only_the_fields_that_are_asked_for_come_back(http, parrot):
    body = GAP | {"response_fields": ["content", "timings/cache_n", "absent"]}
    answer = (await http.post("/infill", json=body)).json()
    assert answer == {"content": parrot.says, "timings/cache_n": 0}


@pytest.mark.parametrize("parrot", [[]], indirect=True)
async def test_a_model_without_the_tokens_says_so(client):
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens") as refused:
        await client.completions.create(model="parrot", prompt="a", suffix="b")
    assert refused.value.param == "suffix"
