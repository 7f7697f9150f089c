"""Compare prompts with llama-server's: python benchmarks/templates.py LLAMA_SERVER GGUF [NAME...]

Each chat template of the pinned llama.cpp renders one conversation with tools, there and here.
"""

import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import httpx

from harness import upstream
from harness.lab import until
from harness.parrot import READ, Parrot, serving
from stagemesh.cli.trial.node import LOOPBACK, free_port
from stagemesh.runtime.logs import configure_logs
from stagemesh_llama.text.tokenizer import load_tokenizer

CALL = {"name": "read", "arguments": json.dumps({"path": "a.py"})}
BODY = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What is in a.py? 日本語"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "I should read it.",
            "tool_calls": [{"id": "123456789", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "123456789", "name": "read", "content": "print(1)\n"},
        {"role": "assistant", "content": "It prints 1."},
        {"role": "user", "content": "And in b.py?"},
    ],
    "tools": [
        {
            "type": "function",
            "function": {"name": "read", "description": "Read a file.", "parameters": READ},
        }
    ],
}


def theirs(program: str, model: Path, template: Path) -> list[int] | None:
    port = free_port()
    flags = [
        "--port",
        str(port),
        "-c",
        "256",
        "-t",
        "1",
        "--no-warmup",
        "--fit",
        "off",
        "--offline",
    ]
    command = [program, "-m", str(model), "--chat-template-file", str(template), *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=60) as client,
    ):

        def ready() -> bool:
            with suppress(httpx.TransportError):
                return client.get("/health").is_success
            return server.poll() is not None

        try:
            until(ready, "llama-server")
            if server.poll() is not None:
                return None
            applied = client.post("/apply-template", json=BODY)
            if applied.is_error:
                return None
            asked = {"content": applied.json()["prompt"], "add_special": True}
            return list(client.post("/tokenize", json=asked).json()["tokens"])
        finally:
            server.kill()


async def ours(model: Path, template: str) -> list[int] | None:
    parrot = Parrot("", load_tokenizer(model, template))
    async with serving(parrot) as client:
        await client.post("/v1/chat/completions", json=BODY)
    return list(parrot.jobs[0].prompt) if parrot.jobs else None


def main(program: str, model: str, *names: str) -> int:
    configure_logs("console", "error")
    verdicts = Counter[str]()
    every = sorted(upstream.template("any").parent.glob("*.jinja"))
    for template in map(upstream.template, names) if names else every:
        there = theirs(program, Path(model), template)
        here = anyio.run(ours, Path(model), template.read_text(encoding="utf-8"))
        verdict = "DIFFERENT" if there != here else "same tokens" if here else "both refuse"
        verdicts[verdict] += 1
        print(f"{verdict:12} {template.stem}", flush=True)
    print(dict(verdicts))
    return int("DIFFERENT" in verdicts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
