"""What the text processes add to a request, and what a schema takes from an answer's speed."""

import json
import random
import time
from pathlib import Path
from statistics import median

import anyio
import cyclopts

from harness import upstream
from loopback import SMALL_MODEL, mesh, resolve
from stagemesh import Chat, Message, Sampling
from stagemesh.cli.completion import complete
from stagemesh_llama.stage.survey import header_file
from stagemesh_llama.text.native import NativeText
from stagemesh_llama.text.tokenizer import load_tokenizer

CHAT = Chat(messages=(Message("user", "Why is the sky blue?"),))
HOSTS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron")
FIELDS = {
    "id": {"type": "integer"},
    "host": {"type": "string"},
    "port": {"type": "integer", "minimum": 1, "maximum": 65535},
    "enabled": {"type": "boolean"},
}
RECORDS = {"type": "array", "items": {"properties": FIELDS, "required": [*FIELDS]}}


async def crossings(header: Path) -> None:
    """Each call is made in this process and in a clerk by turns, with a pause as between tokens."""
    template = upstream.template("Qwen-Qwen3-0.6B").read_text("utf-8")
    here, there = NativeText(header, template), load_tokenizer(header, template)
    added: dict[str, list[float]] = {"a short chat's prompt": [], "parsing a token": []}
    for _ in range(200):
        await anyio.sleep(0.005)
        times = [time.perf_counter()]
        near = here.prepare(CHAT)
        times.append(time.perf_counter())
        far = await there.prepare(CHAT, Sampling())
        times.append(time.perf_counter())
        near.read([(0, "a")], final=False)
        times.append(time.perf_counter())
        await far.read([(0, b"a")], final=False)
        times.append(time.perf_counter())
        for each, (a, b, c) in zip(added.values(), (times[:3], times[2:]), strict=True):
            each.append((c - b) - (b - a))
        far.close()
    for name, seconds in added.items():
        print(f"{name}: {median(seconds) * 1000:+.3f} ms")


def records(number: int) -> list[dict[str, str]]:
    dice = random.Random(number)
    rows = [
        {
            "id": dice.randrange(1000, 9999),
            "host": "-".join(dice.sample(HOSTS, 2)),
            "port": dice.randrange(1024, 65535),
            "enabled": False,
        }
        for _ in range(6)
    ]
    task = 'Output the same JSON in full, with every "enabled" set to true.'
    return [{"role": "user", "content": f"```json\n{json.dumps(rows, indent=2)}\n```\n\n{task}"}]


def main(ref: str = SMALL_MODEL, *, rounds: int = 4, stages: int = 1, threads: int = 2) -> None:
    """Every request has records of its own, so that none is drafted from an earlier answer."""
    with header_file(resolve(ref)) as header:
        anyio.run(crossings, header)
    form = {"type": "json_schema", "json_schema": {"name": "records", "schema": RECORDS}}
    for strategy in ("disabled", "suffix"):
        flags = ("--threads", threads, "--ctx-size", 2048, "--speculative-strategy", strategy)
        speeds: tuple[list[float], ...] = ([], [])
        with mesh(ref, stages, *flags) as (client, _):
            for number in range(2 * rounds):
                fields = {"response_format": form} if number % 2 else {}
                answer = complete(
                    client, None, records(number), temperature=0, max_tokens=192, **fields
                )
                speeds[number % 2].append(answer.decode_speed)
        free, held = map(median, speeds)
        print(
            f"{strategy}: {free:.1f} tokens/s, {held:.1f} under a schema: {held / free:.2f} of it"
        )


if __name__ == "__main__":
    cyclopts.run(main)
