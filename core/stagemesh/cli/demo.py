"""`mesh demo`."""

import psutil
from msgspec.structs import replace
from rich.text import Text

from stagemesh import ModelStatus
from stagemesh.cli.completion import Answer, complete
from stagemesh.cli.flags import configured
from stagemesh.cli.output import out, printable
from stagemesh.cli.remote import DEFAULT_URL
from stagemesh.cli.trial.mesh import Trials, open_trials, the_model
from stagemesh.cli.trial.setups import LOOPBACK_CAVEAT, Layers, Setup, Shares
from stagemesh.config.settings import NodeSettings
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import cores

CODE = '''\
def receipt(items, tax_rate):
    """Return the lines of a receipt, with the total last."""
    lines = []
    subtotal = 0
    for name, price, quantity in items:
        if quantity <= 0:
            raise ValueError(f"bad quantity for {name}")
        cost = price * quantity
        subtotal += cost
        lines.append(f"{quantity} x {name}: {cost:.2f}")
    tax = round(subtotal * tax_rate, 2)
    lines.append(f"Tax: {tax:.2f}")
    lines.append(f"Total: {subtotal + tax:.2f}")
    return lines
'''
TASK = "Change the name of this function from `receipt` to `format_receipt`."
PROMPT = f"```python\n{CODE}```\n\n{TASK} Reply with the whole function, and nothing else."
MAX_TOKENS = 180

DRAFTED = "green"
HEIGHTS = "▁▁▂▃▄▅▆▇█"
NEXT_STEPS = {
    "mesh serve": f"serve a model, with a console at {DEFAULT_URL}",
    "mesh chat": "talk to it",
    "mesh invite": "print a token, and then, on another machine:",
    "mesh serve --join TOKEN": "lend that machine to the mesh",
    "mesh bench --shared": "measure what a second node gains, on more prompts",
    "mesh bench --rtt 20": "see what drafts gain over a slow link",
}


@configured("model", "cache_dir", "threads")
def demo(settings: NodeSettings, plugins: Plugins) -> None:
    """Run a code edit on one local process, on two that share the work, and then with drafts.

    Each process has one core, or `--threads`. Only the model stays behind, in the store.
    """
    ref, threads = the_model(settings), settings.threads or 1
    each = "one core" if threads == 1 else f"{threads} cores"
    out.print(
        Text.assemble(("stagemesh", "bold"), f" will run {ref} on nodes of {each} each."),
        soft_wrap=True,
    )
    with open_trials(ref, replace(settings, threads=threads), plugins) as trials:
        both: Setup = Shares(2) if trials.divides() else Layers()
        out.print(
            Text.assemble("The task, through the OpenAI API: ", (TASK, "italic")), soft_wrap=True
        )
        idle = sum(1 - each / 100 for each in psutil.cpu_percent(0.2, percpu=True))
        one = _run(trials, Shares(1), "disabled", Text("One node", "bold"))
        two = _run(trials, both, "disabled", Text("Two nodes", "bold"))
        legend = ("this colour", DRAFTED), " was guessed ahead, then verified by the model"
        title = Text.assemble(
            ("Two nodes with drafts", "bold"), *((": ", *legend) if out.is_terminal else ())
        )
        drafted = _run(trials, both, "auto", title)

    _heading(Text("Result", "bold"))
    _print_result(one, two, drafted)
    if isinstance(both, Layers):
        caveat = "Nodes cannot share a stage of this model, so they took turns, by layers."
    elif round(min(cores(), idle)) < 2 * threads:
        caveat = f"This machine lacked {2 * threads} idle cores, so the nodes held each other up."
    else:
        caveat = LOOPBACK_CAVEAT
    out.print(f"  {caveat}", style="dim", soft_wrap=True)
    _heading(Text("Next", "bold"))
    width = max(map(len, NEXT_STEPS))
    for command, effect in NEXT_STEPS.items():
        out.print(
            Text.assemble("  ", (command.ljust(width), "cyan"), f"  {effect}"), soft_wrap=True
        )


def _run(trials: Trials, setup: Setup, strategy: str, title: Text) -> Answer:
    """Each run has new processes, so that no cache or proposer has seen another's answer."""
    with trials.serve({"strategy": strategy, "ctx_size": 1024}, setup) as (client, model):
        _heading(title)
        _print_stages(model)
        messages = [{"role": "user", "content": PROMPT}]
        answer = complete(client, model.id, messages, _show, temperature=0, max_tokens=MAX_TOKENS)
        out.print()
        return answer


def _show(text: str, drafted: int) -> None:
    pieces = (printable(text[:drafted]), DRAFTED), printable(text[drafted:])
    out.print(Text.assemble(*pieces), end="", soft_wrap=True)


def _heading(title: Text) -> None:
    out.print()
    out.rule(title, align="left", style="dim")


def _print_stages(model: ModelStatus) -> None:
    """A node's bar is as long as its layers, and as high as its share of them."""
    layers = model.stages[-1].layer_end
    for stage in model.stages:
        start, end = (round(32 * layer / layers) for layer in (stage.layer_start, stage.layer_end))
        for each in stage.shares:
            block = HEIGHTS[round(each.share * (len(HEIGHTS) - 1))]
            bar = ("·" * start, "dim"), (block * (end - start), "cyan"), ("·" * (32 - end), "dim")
            part = f"{each.share:.0%} of " if len(stage.shares) > 1 else ""
            held = f"  {part}layers {stage.layer_start} to {stage.layer_end - 1}"
            out.print(Text.assemble(f"  {each.node:<12}", *bar, held))
    out.print()


def _print_result(one: Answer, two: Answer, drafted: Answer) -> None:
    runs = ("one node", one, "cyan"), ("two nodes", two, "cyan"), ("with drafts", drafted, DRAFTED)
    fastest = max(answer.decode_speed for _, answer, _ in runs) or 1
    for label, answer, style in runs:
        bar = ("█" * round(32 * answer.decode_speed / fastest)).ljust(32)
        ratio = f"  {answer.decode_speed / (one.decode_speed or 1):.1f} times" * (answer is not one)
        speed = f"{answer.decode_speed:7.1f} tok/s"
        out.print(Text.assemble(f"  {label:<12}", (bar, style), speed, (ratio, "bold")))
    out.print(
        f"\n  {drafted.timings.draft_n_accepted} of {drafted.tokens} tokens came from drafts."
    )
    if one.text == two.text == drafted.text:
        out.print("  The three answers are identical.")
    else:
        out.print("  The answers differ, as rounding lets them without `mesh serve --exact`.")
