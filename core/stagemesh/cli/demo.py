"""`mesh demo`."""

from rich.text import Text

from stagemesh import ModelStatus
from stagemesh.cli.completion import Answer, complete
from stagemesh.cli.flags import configured
from stagemesh.cli.output import out, printable
from stagemesh.cli.remote import DEFAULT_URL
from stagemesh.cli.trial.mesh import Trials, open_trials, the_model
from stagemesh.config.settings import NodeSettings
from stagemesh.runtime.plugins import Plugins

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
NEXT_STEPS = {
    "mesh serve": f"serve a model, with a console at {DEFAULT_URL}",
    "mesh chat": "talk to it",
    "mesh invite": "print a token, and then, on another machine:",
    "mesh serve --join TOKEN": "lend that machine to the mesh",
    "mesh bench --rtt 20": "see what drafts gain over a slow link",
}


@configured("model", "cache_dir", "threads")
def demo(settings: NodeSettings, plugins: Plugins) -> None:
    """Split a small model over two local processes, and run a code edit with drafts off and on.

    Only the model stays behind, in the store.
    """
    ref = the_model(settings)
    out.print(
        Text.assemble(("stagemesh", "bold"), f" will split {ref} over two processes."),
        soft_wrap=True,
    )
    with open_trials(ref, settings, plugins) as trials:
        plain = _run(trials, "disabled", Text("Drafts off", "bold"), introduce=True)
        legend = ("this colour", DRAFTED), " was guessed ahead, then verified by the model"
        title = Text.assemble(("Drafts on", "bold"), *((": ", *legend) if out.is_terminal else ()))
        drafted = _run(trials, "auto", title)

    _heading(Text("Result", "bold"))
    _print_result(plain, drafted)
    _heading(Text("Next", "bold"))
    width = max(map(len, NEXT_STEPS))
    for command, effect in NEXT_STEPS.items():
        out.print(
            Text.assemble("  ", (command.ljust(width), "cyan"), f"  {effect}"), soft_wrap=True
        )


def _run(trials: Trials, strategy: str, title: Text, *, introduce: bool = False) -> Answer:
    """Each run has new processes, so that no cache or proposer has seen the other's answer."""
    with trials.serve({"strategy": strategy, "ctx_size": 1024}, rtt_ms=0) as (client, model):
        if introduce:
            _print_stages(model)
            out.print(
                Text.assemble("\nThe task, through the OpenAI API: ", (TASK, "italic")),
                soft_wrap=True,
            )
        _heading(title)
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
    out.print()
    layers = model.stages[-1].layer_end
    for stage in model.stages:
        start, end = (round(32 * layer / layers) for layer in (stage.layer_start, stage.layer_end))
        bar = ("·" * start, "dim"), ("█" * (end - start), "cyan"), ("·" * (32 - end), "dim")
        held = f"  layers {stage.layer_start} to {stage.layer_end - 1}"
        out.print(Text.assemble(f"  {stage.node:<12}", *bar, held))


def _print_result(plain: Answer, drafted: Answer) -> None:
    fastest = max(plain.decode_speed, drafted.decode_speed) or 1
    for label, answer, style in (("drafts off", plain, "cyan"), ("drafts on", drafted, DRAFTED)):
        bar = ("█" * round(32 * answer.decode_speed / fastest)).ljust(32)
        out.print(
            Text.assemble(f"  {label:<12}", (bar, style), f"{answer.decode_speed:7.1f} tok/s")
        )
    ratio = drafted.decode_speed / (plain.decode_speed or 1)
    guessed = f"{drafted.timings.draft_n_accepted} of {drafted.tokens} tokens came from drafts"
    out.print(Text.assemble("\n  ", (f"{ratio:.1f} times the speed", "bold"), f": {guessed}."))
    if plain.text == drafted.text:
        out.print("  The two answers are identical.")
    else:
        out.print("  The two answers differ, as rounding lets them without `mesh serve --exact`.")
