"""A model served by one or two throwaway nodes."""

import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio
import httpx

from stagemesh import ModelStatus, StageOptions, UsageError
from stagemesh.cli.fetching import fetch
from stagemesh.cli.output import spinner
from stagemesh.cli.remote import connect, read_status
from stagemesh.cli.status import doing
from stagemesh.cli.trial.link import slow_link
from stagemesh.cli.trial.node import LOOPBACK, POLL_SECONDS, LocalNode
from stagemesh.cli.trial.setups import Layers, Setup, Shares, check, stages_of
from stagemesh.config.settings import DEFAULT_MODEL, SETTINGS, NodeSettings
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import cores

HARDWARE = ("threads", "device", "gpu_layers", "cpu_moe")
WAITING_POLLS = 600
"""Both nodes are up, so a model that waits this long lacks something that will not come."""


class Trials:
    """Starts meshes that serve the model `ref`. They share stores, so weights are fetched once."""

    def __init__(self, ref: str, settings: NodeSettings, plugins: Plugins, folder: Path) -> None:
        """Fetches the model here first, where its progress can be shown."""
        self._backend, self._record = anyio.run(fetch, ref, settings, plugins)
        self._ref = ref
        self._settings = settings
        self._folder = folder

    def divides(self) -> bool:
        """Whether nodes can share a stage of the model."""
        options = StageOptions(context=256, slots=1, width=1)
        return anyio.run(self._backend.assess, self._record.model, options).division is not None

    @contextmanager
    def serve(
        self, options: Mapping[str, object], setup: Setup
    ) -> Iterator[tuple[httpx.Client, ModelStatus]]:
        """`options` are the head's, by setting."""
        stages = stages_of(setup)
        options = {**options, "model": self._ref, "parallel": 1, "split": sum(stages) > 1}
        options["split_mode"] = "tensor" if max(stages) > 1 else "layer"
        with ExitStack() as stack:
            with spinner() as tell:
                tell("starting the head")
                nodes = [head := self._start(stack, "head", options, setup)]
                if sum(stages) > 1:
                    tell("starting the worker")
                    nodes.append(self._start(stack, "worker", {}, setup, head.token()))
                client = stack.enter_context(connect(head.url))
                model = _ready(client, nodes, tell)
            check(setup, read_status(client))
            yield client, model
            check(setup, read_status(client))

    def _start(
        self,
        stack: ExitStack,
        name: str,
        options: Mapping[str, object],
        setup: Setup,
        token: str = "",
    ) -> LocalNode:
        node = LocalNode(name, Path(tempfile.mkdtemp(dir=self._folder)))
        node.cache_dir = self._folder / "worker-store" if token else self._settings.cache_dir
        own = {setting: getattr(self._settings, setting) for setting in HARDWARE}
        if isinstance(setup, Shares):
            own["threads"] = own["threads"] or 1
            if own["device"] is None and own["gpu_layers"] is None:
                own["gpu_layers"] = 0
        elif isinstance(setup, Layers):
            own["threads"] = own["threads"] or max(1, cores() // 2)
            if setup.slow:
                port = stack.enter_context(slow_link(node.bind_port, setup.rtt_ms, setup.mbit))
                own["advertise"] = f"{LOOPBACK}:{port}"
                own["max_rtt_ms"] = SETTINGS["max_rtt_ms"].default + 2 * setup.rtt_ms
        node.serve_within(stack, *_flags({**own, **options}), token=token)
        return node


@contextmanager
def open_trials(ref: str, settings: NodeSettings, plugins: Plugins) -> Iterator[Trials]:
    with ExitStack() as stack:
        # Without this, `kill` or a closed terminal would leave nodes or their folders behind.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="stagemesh-", ignore_cleanup_errors=True)
        )
        yield Trials(ref, settings, plugins, Path(folder))


def the_model(settings: NodeSettings) -> str:
    if len(settings.models) > 1:
        raise UsageError(
            f"This runs one model, but {len(settings.models)} are named. Pass one --model."
        )
    return settings.models[0].model if settings.models else DEFAULT_MODEL


def _ready(
    client: httpx.Client, nodes: list[LocalNode], tell: Callable[[str], object]
) -> ModelStatus:
    waited = 0
    while True:
        for node in nodes:
            node.check()
        # If the head has just exited, the next check says why.
        with suppress(httpx.TransportError):
            for model in read_status(client).models:
                if model.state == "ready":
                    return model
                waited += model.state == "waiting"
                if model.state == "failed" or waited > WAITING_POLLS:
                    raise UsageError(f"{model.id} cannot be served. {model.reason}")
                tell(doing(model))
        time.sleep(POLL_SECONDS)


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        setting = SETTINGS[name]
        if isinstance(value, bool):
            yield (setting.flags if value else setting.negative_flags)[0]
        elif value is not None:
            values = value if isinstance(value, tuple) else (value,)
            yield from (f"{setting.flags[0]}={each}" for each in values)
