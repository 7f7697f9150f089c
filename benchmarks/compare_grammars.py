"""Compares grammar engines on real schemas: python benchmarks/compare_grammars.py FOLDER

FOLDER is `maskbench/data` of github.com/guidance-ai/jsonschemabench: schemas, each with valid and
invalid examples. The engine `xgrammar` needs `pip install xgrammar`. Times are processor time, with
Llama 3's vocabulary. It exits 1 if one of our answers fails the validator.
"""

import ctypes
import json
import multiprocessing
import os
import random
import resource
import subprocess
import sys
import time
from collections import Counter, defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import cyclopts
import jsonschema
import numpy as np
import psutil

from harness import upstream
from harness.grammar_walk import Walk, wander
from stagemesh import Chat, Message, RequestError
from stagemesh_llama.text.native import NativeText

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
VOCABULARY = upstream.vocabulary("llama-bpe")
TEXT = NativeText(VOCABULARY, "{% for each in messages %}{{ each.content }}{% endfor %}")
PIECES = TEXT.pieces()
END = min(TEXT.facts.ends)
SECONDS, MEMORY = 5, 4 << 30
"""For all that is done with one schema."""


class Engine(Protocol):
    def compile(self, schema: Any) -> bool: ...
    def restart(self) -> None: ...
    def take(self, token: int) -> bool:
        """Accept the token if it is allowed."""

    def mask(self) -> object: ...


class Ours:
    """A strict `response_format`: all that the text process does, and then the last stage."""

    def __init__(self) -> None:
        TEXT.warm_up()

    def compile(self, schema: Any) -> bool:
        try:
            chat = Chat(messages=(Message("user", "Hello"),), schema=schema)
            self._constraint = TEXT.prepare(chat).rendered.constraint
        except RequestError:
            return False
        return True

    def restart(self) -> None:
        walk = Walk(TEXT, self._constraint)
        self.take, self.mask = walk.take, walk.mask


class LlamaCpp:
    def __init__(self, build: Path) -> None:
        include = f"-DCMAKE_PROJECT_stagemesh_INCLUDE={HERE / 'grammars' / 'theirs.cmake'}"
        for command in (
            ["cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Release", include],
            ["cmake", "--build", build, "--target", "their-grammars"],
        ):
            subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
        self._library = library = ctypes.CDLL(str(build / "their-grammars.so"))
        library.load(os.fsencode(VOCABULARY))
        self.restart, self.take, self.mask = library.restart, library.take, library.mask

    def compile(self, schema: Any) -> bool:
        return bool(self._library.compile(json.dumps(schema).encode()))


class XGrammar:
    def __init__(self) -> None:
        import xgrammar

        self._matcher_of = xgrammar.GrammarMatcher
        self._vocabulary = xgrammar.TokenizerInfo(PIECES, stop_token_ids=[END])
        self._compiler = xgrammar.GrammarCompiler(self._vocabulary, max_threads=1)
        self._bits = np.zeros((1, -(-len(PIECES) // 32)), np.int32)

    def compile(self, schema: Any) -> bool:
        try:
            self._compiled = self._compiler.compile_json_schema(json.dumps(schema))
        except Exception:
            return False
        return True

    def restart(self) -> None:
        matcher = self._matcher_of(self._compiled)
        self.take = matcher.accept_token
        self.mask = lambda: matcher.fill_next_token_bitmask(self._bits)


def examine(engine: Engine, case: dict[str, Any], results: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, function: Any, *arguments: Any) -> Any:
        start = time.process_time()
        result = function(*arguments)
        times[name].append(time.process_time() - start)
        return result

    def takes(value: object, masks: int) -> bool:
        text = json.dumps(value, ensure_ascii=False)
        tokens = [*TEXT.encode(text, add_special=False, parse_special=False), END]
        masked = random.Random(text).choices(range(len(tokens)), k=masks)
        timed("start", engine.restart)
        for index, token in enumerate(tokens):
            if index in masked:
                timed("mask", engine.mask)
            if not timed("token", engine.take, token):
                return False
        return True

    schema, tests = case["schema"], case.get("tests", [])
    engine.compile({"type": "array"})  # so that the fork's page faults are not timed
    if not timed("compile", engine.compile, schema):
        results.send((["refused"], {}))
        return
    valid = [test["data"] for test in tests if test["valid"]]
    complete = all(takes(each, masks=2 * (each is valid[0])) for each in valid)
    sound = not any(takes(test["data"], masks=0) for test in tests if not test["valid"])
    validator = jsonschema.validators.validator_for(schema)(schema)
    verdicts = []
    for seed in range(2):
        engine.restart()
        if (answer := wander(engine.take, PIECES, END, random.Random(seed))) is not None:
            verdicts.append("answers")
            try:
                validator.validate(json.loads(answer.strip().strip("`").removeprefix("json")))
            except (ValueError, jsonschema.ValidationError):
                sound = False
    verdicts += ["enforced", *["complete"] * complete] if sound else ["WRONG"]
    results.send((verdicts, dict(times)))


def isolated(engine: Engine, case: dict[str, Any]) -> tuple[list[str], dict[str, list[float]]]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=examine, args=(engine, case, theirs))
    process.start()
    theirs.close()
    try:
        # The kernel's own limit would make the child's clock coarse.
        while not ours.poll(0.5):
            if psutil.Process(process.pid).cpu_times().user > SECONDS:
                process.kill()
        return ours.recv()  # type: ignore[no-any-return]
    except EOFError:
        return ["died"], {}
    finally:
        process.join()


def main(
    folder: Path,
    *,
    engines: tuple[str, ...] = ("ours", "llama.cpp", "xgrammar"),
    sample: int = 300,
    seed: int = 1,
    build: Path = ROOT / "build" / "grammars",
) -> int:
    """`enforced`: no invalid example is allowed, and random answers pass the validator.

    `complete`: every valid example is allowed too. `died`: a crash, or past the limits.
    """
    paths = random.Random(seed).sample(sorted(folder.glob("*.json")), sample)
    makers: dict[str, Any] = {
        "ours": Ours,
        "llama.cpp": lambda: LlamaCpp(build),
        "xgrammar": XGrammar,
    }
    wrong = 0
    for name in engines:
        engine, counts = makers[name](), Counter[str]()
        times: dict[str, list[float]] = defaultdict(list)
        for path in paths:
            verdicts, more = isolated(engine, json.loads(path.read_bytes()))
            counts.update(verdicts)
            for what, seconds in more.items():
                times[what] += seconds
            if name == "ours" and {"WRONG", "died"} & {*verdicts}:
                print(verdicts[-1], path.name, file=sys.stderr)
                wrong += "WRONG" in verdicts
        print(f"{name}, of {sample}: {dict(counts.most_common())}")
        for what, seconds in times.items():
            middle, high = np.percentile(seconds, [50, 99]) * 1000
            print(f"  {what:8} median {middle:8.3f} ms, 99th percentile {high:8.3f} ms", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
