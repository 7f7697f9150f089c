"""Ollama's JavaScript client and LangChain's ChatOllama, each as a program of its own.

`.ci/long ollama` installs them beside a copy of this folder, which STAGEMESH_CLIENTS names.
"""

import os
from pathlib import Path

import anyio
import pytest

from harness.parrot import qwen, serving

pytestmark = pytest.mark.anyio

FOLDER = Path(os.environ["STAGEMESH_CLIENTS"])
CLIENTS = {
    "javascript": ["node", FOLDER / "with_javascript.mjs"],
    "langchain": [FOLDER / "venv/bin/python", FOLDER / "with_langchain.py"],
}


async def run(client, check, url):
    variables = {"PATH": os.environ["PATH"]}  # so no proxy, and no tracing to LangChain's servers
    ran = await anyio.run_process([*CLIENTS[client], check, url], env=variables, check=False)
    assert ran.returncode == 0, ran.stderr.decode()


@pytest.mark.parametrize("client", CLIENTS)
async def test_reasoning_and_calls_arrive_and_go_back_with_their_results(client, smol):
    async with serving(parrot := qwen(smol)) as http:
        await run(client, "tools", str(http.base_url))
    places = [parrot.prompt().index(part) for part in ('"b.py"', "print(1)", "print(2)")]
    assert places == sorted(places)


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_split_model_answers_streams_keeps_a_format_and_embeds(client, split):
    await run(client, "model", split.url)
