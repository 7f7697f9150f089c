"""`mesh bench`."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx
from cyclopts import Parameter, validators
from msgspec import Struct

from stagemesh import MeshError, ModelStatus, UsageError
from stagemesh.cli.completion import Messages, complete
from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, out, print_json, printable, spinner, table
from stagemesh.cli.remote import connect, read_status
from stagemesh.cli.trial.mesh import HARDWARE, open_trials, the_model
from stagemesh.cli.trial.scores import Sample, Score, score
from stagemesh.cli.trial.setups import LOOPBACK_CAVEAT, Alone, Layers, Setup, Shares
from stagemesh.cli.trial.workloads import WORKLOADS, read_prompts
from stagemesh.config.settings import SETTINGS, SPECULATIVE_SETTINGS, NodeSettings
from stagemesh.config.spelling import suggest
from stagemesh.config.strategy import resolve_strategy
from stagemesh.runtime.plugins import Plugins

USUAL_RUNS = 3
USUAL_CONTEXT = 4096
USUAL_WORKLOADS = ("edit", "tools", "chat")
FILTERS = {"top_k": 40, "top_p": 0.95, "min_p": 0}
"""Sent with a temperature, since each server has defaults of its own."""
MODEL_OPTIONS = ("ctx_size", "cache_type_k", "cache_type_v", "exact", "prefix_cache")
WARM_UP: Messages = [{"role": "user", "content": "Copy this line twice: one, two, three, four."}]

Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=100_000))]
Tell = Callable[[str], object]


class Arm(Struct, frozen=True):
    """A server under test."""

    client: httpx.Client
    model: str
    has_status: bool = True

    def sample(self, messages: Messages, fields: Mapping[str, Any]) -> Sample:
        before = self.status()
        answer = complete(self.client, self.model, messages, **fields)
        if not answer.tokens:
            raise UsageError(f"{self.client.base_url} reports no `usage`, so it cannot be timed.")
        return Sample(answer, before, self.status())

    def status(self) -> ModelStatus | None:
        models = read_status(self.client).models if self.has_status else ()
        return next((model for model in models if model.id == self.model), None)


@configured("model", *MODEL_OPTIONS, *HARDWARE, "cache_dir")
def bench(
    settings: NodeSettings,
    plugins: Plugins,
    *,
    strategy: list[str] | None = None,
    workload: list[Literal["edit", "tools", "chat", "long"]] | None = None,
    prompts: Path | None = None,
    rtt: Annotated[float | None, Parameter(validator=validators.Number(gte=0, lte=2000))] = None,
    mbit: Annotated[float | None, Parameter(validator=validators.Number(gte=1))] = None,
    shared: bool = False,
    url: str | None = None,
    against: list[str] | None = None,
    temperature: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=2))] = 0,
    runs: Count = None,
    max_tokens: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 160,
    seed: int | None = None,
    json: Json = False,
) -> None:
    """Compare strategies on workloads: alone, on two nodes, or against a URL.

    Each strategy gets a mesh of its own on this machine. They take turns on the same prompts, so
    that a noisy machine slows them alike. The context is 4,096 tokens unless it is set.

    Parameters
    ----------
    strategy
        A strategy, then any `[speculative]` keys: `suffix,ngram_min=3`. Repeatable. By default
        `disabled` and `auto`. Answers are compared with the first one's.
    workload
        Repeatable. By default all but `long`, unless `--prompts` is given.
    prompts
        Your own prompts, one a line: text or, in a `.jsonl` file, `{"messages": [...]}`.
    rtt
        Split the model in two, over a link with this round trip in milliseconds.
    mbit
        With `--rtt`, the link's bandwidth in megabits a second. By default it has no limit.
    shared
        Compare one node with two that share a stage. Each has one core, or `--threads`.
    url
        Measure this running server. `--model` then picks among its models.
    against
        The URL of another server, such as `llama-server`, to take turns with. Repeatable.
    temperature
        Above 0, every server is also given one seed, top-k 40, top-p 0.95 and no min-p.
    runs
        Prompts for each workload. By default 3, or all of your own.
    max_tokens
        The longest answer.
    seed
        Picks the prompts. By default each run of this command has new ones.
    """
    if mbit and rtt is None:
        raise UsageError("--mbit is for the link of a split model. Pass --rtt too.")
    if shared and rtt is not None:
        raise UsageError(
            "--shared runs over loopback, since the simulated link is too coarse for a shared "
            "stage's exchanges. Leave out --rtt. `mesh plan --machines` estimates other links."
        )
    seed = random.randrange(10_000) if seed is None else seed
    work = _gather(workload or (() if prompts else USUAL_WORKLOADS), prompts, runs, seed)
    model = settings.models[0] if settings.models else settings.defaults
    options = {name: getattr(model, name) for name in MODEL_OPTIONS}

    fields = {"temperature": temperature, "max_tokens": max_tokens}
    fields |= {**FILTERS, "seed": seed} if temperature else {}

    with ExitStack() as stack:
        rivals = {each: _running(stack.enter_context(connect(each))) for each in against or ()}
        if url:
            wanted = the_model(settings) if settings.models else None
            hardware = {name: getattr(settings, name) for name in HARDWARE}
            _refuse_with_url(
                {"--strategy": strategy, "--rtt": rtt, "--shared": shared or None},
                options | hardware,
            )
            arms = {"": _running(stack.enter_context(connect(url)), wanted)}
        else:
            options["ctx_size"] = model.ctx_size or USUAL_CONTEXT
            texts = strategy or ("disabled", "auto")
            tables = {text: options | _parse_strategy(text, plugins) for text in texts}
            trials = stack.enter_context(open_trials(the_model(settings), settings, plugins))
            if shared and not trials.divides():
                raise UsageError(
                    f"Nodes cannot share a stage of {the_model(settings)}. Leave out --shared."
                )
            if mbit:  # or the worker's weights would come over the slow link
                with trials.serve(tables[texts[0]], Layers()):
                    pass
            arms = {}
            for (text, keys), (suffix, setup) in product(
                tables.items(), _setups(shared, rtt, mbit).items()
            ):
                client, ready = stack.enter_context(trials.serve(keys, setup))
                arms[text + suffix] = Arm(client, ready.id)
        with spinner() as tell:
            scores = _race(arms | rivals, work, fields, tell)

    model_id = next(iter(arms.values())).model
    if json:
        link = {"rtt_ms": rtt, "mbit": mbit, "shared": shared}
        print_json({"model": model_id, **link, "seed": seed, "results": scores})
    else:
        where = f"at {url}" if url else "alone" if rtt is None else f"split at {rtt:g} ms"
        where = "alone and shared" if shared else where
        where += f" and {mbit:g} Mbit" if mbit else ""
        out.print(printable(f"{model_id}, {where}, --seed {seed}\n"), soft_wrap=True)
        _print_scores(scores)
        if shared:
            out.print(LOOPBACK_CAVEAT, style="dim", soft_wrap=True)


def _setups(shared: bool, rtt: float | None, mbit: float | None) -> dict[str, Setup]:
    """By what each adds to a strategy's name."""
    if shared:
        return {" on 1 node": Shares(1), " on 2 nodes": Shares(2)}
    return {"": Alone() if rtt is None else Layers(rtt, mbit or math.inf)}


def _gather(
    workloads: Sequence[str], own: Path | None, runs: int | None, seed: int
) -> dict[str, list[Messages]]:
    work = {
        name: list(islice(WORKLOADS[name](random.Random(seed)), runs or USUAL_RUNS))
        for name in workloads
    }
    if own:
        work[own.name] = read_prompts(own)[:runs]
    for name, prompts in work.items():
        if runs and len(prompts) < runs:
            raise UsageError(f"--runs is {runs}, but {name} has {len(prompts)} prompts. Lower it.")
    return work


def _refuse_with_url(flags: Mapping[str, object], options: Mapping[str, object]) -> None:
    given = [flag for flag, value in flags.items() if value is not None]
    given += [SETTINGS[n].flags[0] for n, value in options.items() if value != SETTINGS[n].default]
    if given:
        raise UsageError(
            f"A running server has its own settings. With --url, leave out {', '.join(given)}."
        )


def _parse_strategy(text: str, plugins: Plugins) -> dict[str, object]:
    name, *pairs = text.split(",")
    keys: dict[str, object] = {"strategy": name}
    for pair in pairs:
        key, _, value = pair.strip().partition("=")
        if key not in SPECULATIVE_SETTINGS:
            raise UsageError(
                f"--strategy {text} has no key {key!r}. {suggest(key, SPECULATIVE_SETTINGS)}"
            )
        keys[key] = value
    resolve_strategy(keys, plugins)
    return keys


def _running(client: httpx.Client, wanted: str | None = None) -> Arm:
    try:
        served = [entry["id"] for entry in client.get("/v1/models").json()["data"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{client.base_url} does not list models as OpenAI's API does.") from error
    if not served:
        raise UsageError(f"{client.base_url} serves no model.")
    model = wanted or served[0]
    if model not in served:
        raise UsageError(f"{client.base_url} does not serve {model}. {suggest(model, served)}")
    try:
        read_status(client)
    except MeshError:
        return Arm(client, model, has_status=False)
    return Arm(client, model)


def _race(
    arms: Mapping[str, Arm],
    work: Mapping[str, Sequence[Messages]],
    fields: Mapping[str, Any],
    tell: Tell,
) -> list[Score]:
    tell("warming up")
    for arm in arms.values():
        arm.sample(WARM_UP, {**fields, "max_tokens": min(24, fields["max_tokens"])})
    scores = []
    for workload, prompts in work.items():
        samples: dict[str, list[Sample]] = {name: [] for name in arms}
        for run, messages in enumerate(prompts):
            for name in list(arms)[:: -1 if run % 2 else 1]:
                tell(f"{workload}, run {run + 1} of {len(prompts)}  {name}")
                samples[name].append(arms[name].sample(messages, fields))
        first = next(iter(samples.values()))
        for name, taken in samples.items():
            label = name or taken[0].answer.timings.speculative_strategy or "unknown"
            scores.append(score(workload, label, taken, None if taken is first else first))
    return scores


_ROWS: dict[str, Callable[[Score], object]] = {
    "decode, tok/s": lambda s: f"{s.decode_tok_s:.1f}",
    "whole request, tok/s": lambda s: f"{s.request_tok_s:.1f}",
    "first token, ms": lambda s: f"{s.first_token_ms:,.0f}",
    "drafts accepted": lambda s: None if s.acceptance is None else f"{s.acceptance:.0%}",
    "lookup, µs": lambda s: None if s.lookup_us is None else f"{s.lookup_us:,.1f}",
    "windows": lambda s: s.windows,
    "  refilled": lambda s: s.windows_refilled,
    "  wasted": lambda s: s.windows_wasted,
    "stages busy": lambda s: " ".join(f"{share:.0%}" for share in s.stage_busy) or None,
    "nodes waiting": lambda s: " ".join(f"{share:.0%}" for share in s.node_waiting) or None,
    "same output": lambda s: None if s.matched is None else f"{s.matched} of {s.runs}",
}


def _print_scores(scores: Sequence[Score]) -> None:
    for workload in dict.fromkeys(each.workload for each in scores):
        columns = [each for each in scores if each.workload == workload]
        rows = table(workload, *(f">{printable(each.strategy)}" for each in columns))
        for label, read in _ROWS.items():
            rows.add_row(
                label, *("-" if cell is None else str(cell) for cell in map(read, columns))
            )
        out.print(rows)
        out.print()
    out.print("Speeds and first-token times are medians. Counts are over all runs.", style="dim")
