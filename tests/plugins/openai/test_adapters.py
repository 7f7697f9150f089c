"""llama-server's `lora` and /lora-adapters. `e2e/adapted.py` has them on real nodes."""

import pytest
from msgspec.structs import replace

from harness.parrot import Parrot
from stagemesh import Adapter

pytestmark = pytest.mark.anyio

ONE, TWO = Adapter("/srv/one.gguf", 0.5), Adapter("https://me:secret@host/two.gguf?key=a/b", 0)


@pytest.fixture
def parrot():
    parrot = Parrot()
    parrot.settings = replace(parrot.settings, lora=(ONE, TWO))
    return parrot


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/responses", {"input": "a"}),
        ("/completion", {"prompt": "a"}),
        ("/v1/embeddings", {"input": "a"}),
    ],
)
async def test_a_request_chooses_by_number(http, parrot, route, body):
    for lora, mix in [
        ([], {ONE.ref: 0.5}),
        ([{"id": 1, "scale": 2}], {TWO.ref: 2}),
        ([{"id": 7, "scale": 0}], {}),
    ]:
        (await http.post(route, json=body | {"lora": lora})).raise_for_status()
        assert dict(parrot.jobs[-1].adapters) == mix
    for wrong in {"id": 2, "scale": 1}, {"path": ONE.ref, "scale": 1}, {"id": 0}:
        assert (await http.post(route, json=body | {"lora": [wrong]})).status_code == 400


async def test_they_are_listed_without_their_places(http):
    listed = (await http.get("/lora-adapters")).json()
    assert [(each["id"], each["path"], each["scale"]) for each in listed] == [
        (0, "one.gguf", 0.5),
        (1, "two.gguf", 0),
    ]
    assert "make a preset" in (await http.post("/lora-adapters", json=[])).text
