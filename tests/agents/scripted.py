"""A plugin under which the llama backend's model says what a script tells it to.

The template, the grammar, the parser, the stages and their caches all do their real work. Only the
choice of each token is replaced, and drafts are verified against that choice.
"""

import json
import os
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stagemesh import Chat, Outcome, RequestEnded, SinkSpec, hookimpl
from stagemesh_llama.backend import LlamaBackend

FOLDER = Path(os.environ["SCRIPT_FOLDER"])
"""Holds `script.json`, and is given `turns.jsonl` and `ended.jsonl`."""


def _as_xml(name, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def qwen(prompt, text, name, arguments):
    thought = "One step at a time.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    return thought + (_as_xml(name, arguments) if name else text)


def harmony(prompt, text, name, arguments):
    thought = "<|channel|>analysis<|message|>One step at a time.<|end|><|start|>assistant"
    if not name:
        return f"{thought}<|channel|>final<|message|>{text}"
    call = f"to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"
    return f"{thought}<|channel|>commentary {call}"


def mistral(prompt, text, name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" if name else text


class _Standing:
    """Stands in for an object, of which it changes only the named attributes."""

    def __init__(self, real, **changed):
        self.__dict__ |= {"_real": real, **changed}

    def __getattr__(self, name):
        return getattr(self._real, name)


def _append(name, value):
    with (FOLDER / name).open("ab") as file:
        file.write(msgspec.json.encode(value) + b"\n")


def _scripted_tokenizer(real):
    async def prepare(chat, sampling):
        prompt = await real.prepare(chat, sampling)
        script = json.loads((FOLDER / "script.json").read_text())
        text, name, arguments = "{}" if getattr(chat, "schema", None) else "A title", "", {}
        if isinstance(chat, Chat) and script["steps"][0][0] in {tool.name for tool in chat.tools}:
            results = [message.content for message in chat.messages if message.role == "tool"]
            _append("turns.jsonl", {"tokens": len(prompt.tokens), "results": results})
            text = "The task is done."
            if len(results) < len(script["steps"]):
                name, arguments = script["steps"][len(results)]
        tail = b"".join(map(real.piece, prompt.tokens[-8:])).decode(errors="replace")
        said = globals()[script["format"]](tail, text, name, arguments)
        tokens = [*await real.encode(said, parse_special=True), max(real.ends)]
        return _Standing(prompt, constraint=msgspec.msgpack.encode([tokens, prompt.constraint]))

    return _Standing(real, prepare=prepare)


def _scripted_stage(real):
    scripts = {}
    """For each slot: its answer, and the position after which that begins."""

    def first_output(window):
        return window.position + len(window.tokens) - window.outputs

    def for_real(window):
        """The real sampler is shown the whole answer once, and its grammar must let it end."""
        if not window.opening:
            return replace(window, outputs=0)
        try:
            tokens, constraint = msgspec.msgpack.decode(window.opening.constraint)
        except msgspec.DecodeError:  # the node's own warm-up
            tokens, constraint = [0], b""
        scripts[window.slot] = tokens, first_output(window) - len(window.opening.answer)
        sampling = replace(window.opening.sampling, logit_bias=((tokens[-1], 100.0),))
        opening = replace(
            window.opening, sampling=sampling, constraint=constraint, answer=tokens[:-1]
        )
        return replace(window, outputs=1, opening=opening)

    def verified(window, outcome):
        if outcome.error or not window.outputs:
            return outcome
        tokens, start = scripts[window.slot]
        if window.opening and list(outcome.tokens) != tokens[-1:]:
            return Outcome(window.slot, error="the grammar does not allow the script's answer")
        coming = tokens[first_output(window) - start :] or tokens[-1:]
        draft = window.tokens[len(window.tokens) - window.outputs + 1 :]
        right = next(
            (n for n, (a, b) in enumerate(zip(coming, draft, strict=False)) if a != b), None
        )
        return Outcome(window.slot, coming[: 1 + (len(draft) if right is None else right)])

    async def run(windows, activations):
        output = await real.run([for_real(window) for window in windows], activations)
        pairs = zip(windows, output.outcomes, strict=True)
        return replace(output, outcomes=[verified(*pair) for pair in pairs])

    return _Standing(real, run=run)


_tokenizer, _stage = LlamaBackend.tokenizer, LlamaBackend.stage


async def _load_tokenizer(backend, *arguments):
    return _scripted_tokenizer(await _tokenizer(backend, *arguments))


@asynccontextmanager
async def _open_stage(backend, model, layers, *arguments):
    async with _stage(backend, model, layers, *arguments) as stage:
        yield _scripted_stage(stage) if layers.stop == model.manifest.layers else stage


LlamaBackend.tokenizer, LlamaBackend.stage = _load_tokenizer, _open_stage


class _Ledger:
    def record(self, measurements):
        for measurement in measurements:
            if isinstance(measurement, RequestEnded):
                _append("ended.jsonl", measurement)


@hookimpl
def stagemesh_telemetry():
    return [SinkSpec("ledger", _Ledger)]
