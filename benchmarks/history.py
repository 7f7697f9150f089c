"""Time how long a history takes to accept: python benchmarks/history.py GGUF

That is this process's CPU time for one request over HTTP, with a model that answers at once.
"""

import json
import sys
import time
from pathlib import Path

import anyio

from harness import upstream
from harness.parrot import READ, Parrot, serving
from stagemesh.runtime.logs import configure_logs
from stagemesh_llama.text.tokenizer import load_tokenizer


def body_of(messages: int) -> bytes:
    history = []
    for turn in range(messages // 4):
        read = {"name": "read", "arguments": json.dumps({"path": f"{turn}.py"})}
        history += [
            {"role": "assistant", "content": f"That was file {turn - 1}."},
            {"role": "user", "content": f"What does file {turn} do?"},
            {"role": "assistant", "tool_calls": [{"id": f"{turn:09}", "function": read}]},
            {"role": "tool", "tool_call_id": f"{turn:09}", "content": "print(1)\n" * 20},
        ]
    history[0] = {"role": "system", "content": "Be brief."}
    tools = [{"type": "function", "function": {"name": "read", "parameters": READ}}]
    return json.dumps({"messages": history, "tools": tools}).encode()


async def main(model: Path) -> None:
    configure_logs("console", "error")
    for name in (None, "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.3-70B-Instruct", "GLM-4.7-Flash"):
        parrot = Parrot("", load_tokenizer(model, name and upstream.template(name).read_text()))
        parrot.context = 10**7
        seconds: dict[int, list[float]] = {100: [], 1000: []}
        async with serving(parrot) as client:
            for messages in [*seconds] * 7:
                body, start = body_of(messages), time.process_time()
                (await client.post("/v1/chat/completions", content=body)).raise_for_status()
                seconds[messages].append(time.process_time() - start)
        few, many = (min(each) * 1000 for each in seconds.values())
        print(f"{name or 'its own'}: {few:.1f} ms for 100, {many:.1f} for 1000, {many / few:.1f}x")


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]))
