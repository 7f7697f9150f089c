"""`mesh doctor`: what a node would find on this machine, and what to fix."""

import errno
import ipaddress
import platform
import secrets
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated, Literal

import anyio
import httpx
import msgspec
import psutil
from cyclopts import Parameter
from msgspec import Struct
from msgspec.structs import replace
from rich.text import Text

from stagemesh.backend import Backend, Device
from stagemesh.cli import reporting
from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, err, out, print_json, table
from stagemesh.cli.remote import is_this_machine
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import format_size
from stagemesh.errors import LinkError, MeshError, NotAdmittedError, UsageError
from stagemesh.runtime.http.server import listen
from stagemesh.runtime.models import drafters
from stagemesh.runtime.peers.roster import has_ended
from stagemesh.runtime.peers.state import State, read_state
from stagemesh.runtime.peers.switchboard import DEFAULT_PORT, choose_transports, transport_of
from stagemesh.runtime.peers.token import parse_token
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import cores, free_memory, hardware_of
from stagemesh.runtime.serving import shortages
from stagemesh.runtime.weights.records import Record
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.transport import Transport, TransportContext

ENOUGH_MEMORY = 1 << 30
ENOUGH_DISK = 2 << 30
"""Both are about what the default model takes."""
DIAL_SECONDS = 5.0
GPU_DRIVERS = {"/dev/nvidiactl": "cuda", "/dev/kfd": "rocm", "/dev/dri/renderD128": "vulkan"}
COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


class Finding(Struct, frozen=True):
    topic: str
    state: Literal["ok", "warning", "problem"]
    text: str


@configured(
    *("cache_dir", "state_dir", "host", "port", "api_key_file", "no_auth"),
    *("bind_ip", "bind_port", "advertise", "transport", "relay", "join", "join_file", "peer"),
    *("threads", "max_memory", "max_vram", "device", "gpu_layers", "cpu_moe"),
)
async def doctor(
    settings: NodeSettings,
    plugins: Plugins,
    *,
    self_test: bool = False,
    report: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    json: Json = False,
) -> int:
    """Check this machine's devices, memory, ports and peers, and say what to fix.

    Give it the flags or `--config` that you give `mesh serve`. It exits 1 if it finds a problem.

    Parameters
    ----------
    self_test
        Compare each device with the CPU for every type of weights, whatever it has passed before.
    report
        Do that, and write all that a bug report needs to this file. It has no secrets or prompts.
    """
    if report:
        reporting.write(report, {})  # so that a bad path is refused before the minutes of tests
    findings = [Finding("plugins", "warning", sentence) for sentence in plugins.skipped]
    for backend in plugins.backends:
        findings += await _devices(backend, settings, self_test or bool(report))
    findings += [*_resources(settings), *_shortages(settings), _store(settings.cache_dir)]
    with suppress(UsageError):  # which `_store` has reported
        findings += _drafts(list(ModelStore(settings.cache_dir).records))
    if report:  # the later findings have addresses
        reporting.write(report, await reporting.gather(settings, plugins, findings))
        err.print(f"Wrote {report}.", soft_wrap=True)
    findings += _ports(settings)
    try:
        findings += await _peers(settings, plugins)
    except UsageError as error:
        findings.append(Finding("peers", "problem", str(error)))
    if json:
        print_json(findings)
    else:
        rows = table("check", "", "finding")
        for each in findings:
            rows.add_row(each.topic, Text(each.state, COLOURS[each.state]), each.text)
        out.print(rows)
    return int(any(each.state == "problem" for each in findings))


async def _devices(backend: Backend, settings: NodeSettings, self_test: bool) -> list[Finding]:
    hardware = hardware_of(settings)
    try:
        tested = await backend.self_test(hardware) if self_test else ()
        machine = await backend.probe(hardware)
        on_cpu = (
            machine if machine.arithmetic else await backend.probe(replace(hardware, gpu_layers=0))
        )
    except MeshError as error:
        return [Finding("devices", "problem", str(error))]
    findings = [Finding("backend", "ok", f"{backend.name}: {backend.version}")]
    findings += [Finding("device", "ok", _describe(device)) for device in machine.devices]
    for topic, verdicts in ("device", machine.left_out), ("self-test", tested):
        findings += [Finding(topic, "ok" if v.passed else "problem", v.text) for v in verdicts]

    build = _build_for_gpu()
    unwanted = settings.device is not None or settings.gpu_layers == 0 or machine.left_out
    if build and not unwanted and not any(device.gpu for device in machine.devices):
        fix = f"Install again with STAGEMESH_BACKEND={build}, or check the driver."
        findings.append(Finding("device", "warning", f"This machine's GPU is not in use. {fix}"))
    if platform.machine() == "x86_64" and "AVX2" not in on_cpu.arithmetic.split():
        text = (
            f"{on_cpu.arithmetic}. Without AVX2 it is slow. In a VM, pass the host's CPU through."
        )
        return [*findings, Finding("instructions", "warning", text)]
    return [*findings, Finding("instructions", "ok", on_cpu.arithmetic)]


def _build_for_gpu() -> str | None:
    return next((build for driver, build in GPU_DRIVERS.items() if Path(driver).exists()), None)


def _describe(device: Device) -> str:
    room = f", {format_size(device.free)} of {format_size(device.total)} free" if device.gpu else ""
    return f"{device.name}: {device.description.strip()}{room}"


def _resources(settings: NodeSettings) -> Iterator[Finding]:
    if (threads := settings.threads or cores()) > cores():
        text = f"{threads} threads on {cores()} cores wait for each other. Lower --threads."
        yield Finding("threads", "warning", text)
    else:
        yield Finding("threads", "ok", f"{threads}, on {cores()} cores")
    free = free_memory()
    text = f"{format_size(free)} of {format_size(psutil.virtual_memory().total)} is free"
    if (settings.max_memory or 0) > free:
        yield Finding("memory", "warning", f"Only {text}. Lower --max-memory, or free some.")
    elif free < ENOUGH_MEMORY:
        yield Finding("memory", "warning", f"Only {text}. Free some, or join a larger machine.")
    else:
        yield Finding("memory", "ok", text)


def _shortages(settings: NodeSettings) -> Iterator[Finding]:
    try:
        for memory, shortage in shortages.remembered(settings.state_dir).items():
            if shortage.most is not None:
                text = f"{memory} has run out, so the node lent only {format_size(shortage.most)}."
                yield Finding("memory", "warning", f"{text} It tries more by itself.")
    except UsageError as error:
        yield Finding("memory", "problem", str(error))


def _store(folder: Path) -> Finding:
    try:
        free = shutil.disk_usage(ModelStore(folder).folder).free
    except UsageError as error:
        return Finding("store", "problem", str(error))
    text = f"{folder} has {format_size(free)} free"
    if free < ENOUGH_DISK:
        return Finding("store", "warning", f"{text}. Free some, or name another --cache-dir.")
    return Finding("store", "ok", text)


def _drafts(records: list[Record]) -> Iterator[Finding]:
    """For each stored model, the drafter that `auto` would try, or that one would pay."""
    for record in records:
        manifest, kinds = record.model.manifest, record.model.side_files.keys() - {"mmproj"}
        if manifest.attached or kinds:
            own = manifest.attached or ", ".join(sorted(kinds))
            yield Finding("drafts", "ok", f"{record.id} has a drafter of its own: {own}")
        elif found := drafters.candidates(manifest, manifest.size, records):
            yield Finding("drafts", "ok", f"{record.id} can draft with {found[0].id}")
        elif advice := drafters.advice(manifest.size):
            yield Finding("drafts", "warning", f"{record.id}: {advice}")


def _ports(settings: NodeSettings) -> Iterator[Finding]:
    running = False
    try:
        listen(settings).close()
        text = f"{settings.port or 'Some port'} on {settings.host} is free"
        yield Finding("API port", "ok", text)
    except UsageError as error:
        if running := _node_answers(settings):
            yield Finding("API port", "ok", f"A node is running on {settings.port}")
        else:
            yield Finding("API port", "problem", str(error))

    host = settings.bind_ip or ""
    port = DEFAULT_PORT if settings.bind_port is None else settings.bind_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
        text = f"{port or 'Some port'} is free. Let it through any firewall."
        yield Finding("peer port", "ok", text)
    except OSError as error:
        if running and error.errno == errno.EADDRINUSE:
            text = f"That node listens on {port}. Let it through any firewall."
            yield Finding("peer port", "ok", text)
        else:
            text = f"{port} cannot be opened: {error.strerror}. Check --bind-ip and --bind-port."
            yield Finding("peer port", "problem" if host or settings.bind_port else "warning", text)

    everywhere = not host or ipaddress.ip_address(host).is_unspecified
    hosts = _own_addresses(ipv6=host != "0.0.0.0") if everywhere else [host]
    if reachable := settings.advertise or ", ".join(filter(_leaves_this_machine, hosts)):
        yield Finding("address", "ok", f"Peers are told {reachable}")
    else:
        text = "No other machine can dial this one. Connect it, or set --bind-ip or --advertise."
        yield Finding("address", "warning", text)


def _node_answers(settings: NodeSettings) -> bool:
    """`/readyz` needs no key, and other servers' has another shape."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    with suppress(httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError):
        if is_this_machine(host):
            url = httpx.URL(scheme="http", host=host, port=settings.port, path="/readyz")
            answer = httpx.get(url, trust_env=False, timeout=2).content
            return msgspec.json.decode(answer, type=dict[str, bool]).keys() == {"ready"}
    return False


def _own_addresses(ipv6: bool) -> list[str]:
    families = [socket.AF_INET, *[socket.AF_INET6] * ipv6]
    addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [each.address for each in addresses if each.family in families]


def _leaves_this_machine(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_link_local)


async def _peers(settings: NodeSettings, plugins: Plugins) -> list[Finding]:
    """Dial each member that the token, `--peer` or the state folder names.

    It shows no grant, since that would spend one of the invitation's uses.
    """
    if settings.join:
        token = parse_token(settings.join)
        mesh, usual, known = token.mesh, token.transports, token.addresses
    else:
        state = _remembered(settings.state_dir)
        if state.node.shut_out or has_ended(state.grant, state.clock()):
            text = "Its mesh no longer admits this node. Get a token with `mesh invite` there."
            return [Finding("peers", "problem", text)]
        known = tuple(each for member in state.node.members.values() for each in member)
        mesh, usual = state.mesh, tuple(state.node.ports)
    if not known and not settings.peer:
        return [Finding("peers", "ok", "None to dial. To test the way to a mesh, add --join.")]
    specs = choose_transports(settings, usual, plugins.transports)
    addresses = [*known, *(f"{s.name}://{p}" for s in specs for p in settings.peer)]
    context = TransportContext(
        key=secrets.token_bytes(32),
        secret=lambda: mesh.door,
        bind_ip=settings.bind_ip,
        relays=settings.relay,
    )
    async with AsyncExitStack() as stack:
        try:
            transports = {s.name: await stack.enter_async_context(s.open(context)) for s in specs}
        except OSError as error:
            return [Finding("peers", "problem", f"None can be dialled: {error.strerror}.")]
        return await _dial_all(transports, [a for a in addresses if transport_of(a) in transports])


def _remembered(state_dir: Path) -> State:
    try:
        return read_state(state_dir)
    except UsageError:
        if any(state_dir.glob("*.json")):
            raise
        return State()


async def _dial_all(transports: dict[str, Transport], addresses: Sequence[str]) -> list[Finding]:
    findings = {
        address: Finding("peers", "warning", f"{address} is silent for {DIAL_SECONDS:g} s.")
        for address in addresses
    }

    async def dial(address: str) -> None:
        try:
            await (await transports[transport_of(address)].connect(address)).aclose()
            findings[address] = Finding("peers", "ok", f"{address} answers, and is of this mesh")
        except NotAdmittedError:
            text = f"{address} holds another secret. Get a token with `mesh invite` there."
            findings[address] = Finding("peers", "warning", text)
        except LinkError as error:
            findings[address] = Finding("peers", "warning", str(error))

    with anyio.move_on_after(DIAL_SECONDS):
        async with anyio.create_task_group() as tasks:
            for address in findings:
                tasks.start_soon(dial, address)
    # A member has several addresses, and one that works is enough.
    if any(each.state == "ok" for each in findings.values()):
        return list(findings.values())
    text = (
        "No member can be joined. Check that one runs, and its firewall, or use --transport quic."
    )
    return [*findings.values(), Finding("peers", "problem", text)]
