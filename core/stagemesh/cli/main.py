"""The `mesh` command. A subcommand's module is imported only when it is run."""

import gc
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence

from cyclopts import App, CycloptsError, Group, Parameter

from stagemesh import MeshError, UsageError, __version__

RUN = Group("Run a mesh", sort_key=0)
TALK = Group("Talk to a running node", sort_key=1)
PREPARE = Group("Prepare and measure", sort_key=2)
DIAGNOSE = Group("Diagnose", sort_key=3)

# A target is `module:command` in this package: a function, or an `App` if it has subcommands.
COMMANDS = [
    (RUN, "run:run", "Pull a model if need be, and talk to it."),
    (RUN, "demo:demo", "Watch a small model run on one local process, and then on two."),
    (RUN, "serve:serve", "Run a node."),
    (RUN, "serve:client", "Offer a mesh's models on this machine, and compute nothing."),
    (RUN, "invite:invite", "Print the token that another machine joins with."),
    (RUN, "public:discover", "Show the meshes that are listed for anyone to use."),
    (TALK, "chat:chat", "Talk to a model."),
    (TALK, "status:status", "Show the mesh's nodes and models."),
    (TALK, "status:ps", "List the models that are loaded."),
    (TALK, "loading:load", "Serve another model."),
    (TALK, "loading:unload", "Stop serving a model."),
    (TALK, "keys:keys", "Add, list and revoke API keys."),
    (TALK, "usage:usage", "Show who has used what."),
    (TALK, "members:members", "List the nodes that are allowed in."),
    (TALK, "members:remove", "Shut a node out."),
    (PREPARE, "models:pull", "Download a model."),
    (PREPARE, "models:models", "Download, import, create, list, inspect and remove models."),
    (PREPARE, "bench:bench", "Compare strategies on workloads."),
    (PREPARE, "replay:replay", "Score proposers on recorded conversations."),
    (PREPARE, "plan:plan", "Show which node would hold which layers, and why."),
    (DIAGNOSE, "doctor:doctor", "Check this machine, and say what to fix."),
    (DIAGNOSE, "config:config", "Check a config file."),
    (DIAGNOSE, "plugins:plugins", "List the installed plugins."),
]

ELSEWHERE = {
    **dict.fromkeys(("list", "ls"), "`mesh models list` lists the stored models"),
    **dict.fromkeys(("rm", "delete"), "`mesh models remove NAME` removes a model"),
    **dict.fromkeys(("cp", "create"), "`mesh models create NAME --from REF` makes a preset"),
    "show": "`mesh models show NAME` describes a model",
    "import": "`mesh models import` takes other programs' models",
    "prune": "`mesh models prune` frees the store's disk",
    "stop": "`mesh unload NAME` stops serving a model",
}
"""What people type who know Ollama or LM Studio."""


def version() -> str:
    from stagemesh.runtime.plugins import load_plugins

    backends = [f"{backend.name} backend: {backend.version}" for backend in load_plugins().backends]
    return "\n".join([f"stagemesh {__version__}", *backends])


def application(arguments: Sequence[str]) -> App:
    app = App(
        name="mesh",
        help="Pool a few machines to run one language model. Start with `mesh run REF`.",
        version=version,
        version_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for order, (group, target, summary) in enumerate(COMMANDS):
        # With a summary, the list of commands imports nothing. The chosen one has its docstring.
        chosen = target.partition(":")[2] in arguments[:1]
        app.command(
            f"stagemesh.cli.{target}", group=group, help=None if chosen else summary, sort_key=order
        )
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit 2 for a user's mistake, 1 for any other deliberate error and 130 for Ctrl-C."""
    if arguments is None:
        _hide_token(arguments := sys.argv[1:])
        gc.set_threshold(20_000)  # or importing, or parsing a large body, sets off many collections
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that cannot show every character
    try:
        if arguments and (word := arguments[0]) in ELSEWHERE:
            raise UsageError(f"There is no `mesh {word}`. {ELSEWHERE[word]}.")
        code = application(arguments)(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
        sys.exit(code)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would report that again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except CycloptsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MeshError, KeyboardInterrupt, BaseExceptionGroup) as error:
        causes = list(_leaves(error))
        if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
            sys.exit(130)
        if not all(isinstance(cause, MeshError) for cause in causes):
            raise
        cause = next((cause for cause in causes if isinstance(cause, UsageError)), causes[0])
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(2 if isinstance(cause, UsageError) else 1)


def _hide_token(arguments: Sequence[str]) -> None:
    """Every user of a machine sees a command line. So a node starts again with a variable."""
    words = [part for word in arguments for part in re.split("(?<=^--join)=", word)]
    alone = sum(word.startswith("--join") for word in words) == 1
    if words[:1] in (["serve"], ["client"]) and alone and "--join" in words[:-1]:
        at = words.index("--join")
        variables = {k: v for k, v in os.environ.items() if k != "MESH_JOIN_FILE"}
        command = [
            sys.executable,
            *sys.orig_argv[1 : -len(arguments)],
            *words[:at],
            *words[at + 2 :],
        ]
        if words[at + 1].strip():
            os.execve(sys.executable, command, variables | {"MESH_JOIN": words[at + 1]})


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
