from contextlib import asynccontextmanager

import anyio
import pytest

from harness.parrot import Parrot, serving
from stagemesh import RequestError
from stagemesh.exchange import expect_a_wait

MESSAGES = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
BODIES = {
    "/v1/chat/completions": MESSAGES,
    "/v1/messages": MESSAGES,
    "/v1/responses": {"input": "hi"},
}


@pytest.mark.anyio
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_is_kept_alive_while_its_model_loads(path, fails, monkeypatch):
    monkeypatch.setattr("stagemesh.exchange.KEEP_ALIVE_SECONDS", 0.02)
    parrot, loaded = Parrot("Hello"), anyio.Event()
    call = parrot.call

    @asynccontextmanager
    async def slowly(request, caller):
        expect_a_wait()
        await loaded.wait()
        if fails:
            raise RequestError("It does not fit.", status=503)
        async with call(request, caller) as events:
            yield events

    parrot.call = slowly
    body = BODIES[path] | {"stream": True}
    async with serving(parrot) as client, client.stream("POST", path, json=body) as response:
        lines = response.aiter_lines()
        assert await anext(lines) == ": keep-alive"
        loaded.set()
        rest = "".join([line async for line in lines])
    assert ("It does not fit." if fails else "H") in rest
