"""Breaks a stage in mid-answer in each way, and checks the answer and its pause.

    python benchmarks/failover.py MODEL [CASE...]

MODEL runs in three stages with one spare, each node in a network
namespace with no route out (Linux, with iproute2, nftables and the test dependencies). A case is
FAULT-STAGE-PHASE, such as kill-1-decode. The default is every case. Stage 0 is the head: for those
cases every node names the model, and the request goes to a `mesh client`.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path

import anyio
import httpx

from harness.lab import Lab, until
from harness.namespaces import Lan
from stagemesh import StageOptions
from stagemesh.cli.completion import complete
from stagemesh.placement.costs import Sizes
from stagemesh.runtime.models.assessing import CPU_WIDTH
from stagemesh.runtime.models.lifecycle import SHUN_SECONDS
from stagemesh.runtime.peers.membership import SETTLE_SECONDS
from stagemesh.runtime.plugins import load_plugins
from stagemesh.runtime.weights.store import ModelStore

ISOLATED = "STAGEMESH_ISOLATED"
OWN_IP = "10.77.0.254"
PHASES = ("prefill", "decode")
HEAD_CASES = [*map("-".join, product(("kill", "freeze", "partition"), "0", PHASES))]
CASES = [
    *map("-".join, product(("kill", "freeze", "partition"), "12", PHASES)),
    *(f"cut-1-{phase}" for phase in PHASES),  # only the link from stage 1 to stage 2
    "crash-2-decode",  # only the stage's own process is killed
    "stuck-1-decode",  # or stopped
    "drain-2-decode",
    *HEAD_CASES,
]
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
OPTIONS = StageOptions(context=512, slots=1, width=CPU_WIDTH, exact=True, drafts=True)
SERVED = ("--exact", "--ctx-size", OPTIONS.context, "--parallel", 1, "--no-prefix-cache")
# The answer takes many round trips, so that most of it is still to come when a fault strikes.
SERVED += ("--speculative-verify-window-max-tokens", 3, "--split-mode", "layer")
ANSWER = {"temperature": 0, "max_tokens": 256, "ignore_eos": True}
ROWS = "".join(f"Row {n}: the shelf holds {n * 7} boxes.\n" for n in range(14))
MESSAGES = [{"role": "user", "content": f"Repeat this list exactly.\n{ROWS}"}]


async def too_little_for_two_stages(ref: str, store: ModelStore) -> int:
    backend = load_plugins().backend_for(ref)
    model = await backend.resolve(ref, store, lambda *_: None)
    sizes = Sizes(model.manifest, await backend.assess(model, OPTIONS))
    halves = (
        (sizes.memory(0, cut), sizes.memory(cut, sizes.layers)) for cut in model.manifest.cuts
    )
    return min(map(max, halves)) - 2**20


class Mesh:
    def __init__(self, lab: Lab, lan: Lan, model: str, heads_fail: bool) -> None:
        memory = (
            "--max-memory",
            anyio.run(too_little_for_two_stages, model, ModelStore(lab.folder)),
        )
        served, bound = ("--model", model, *SERVED), ("--bind-ip", OWN_IP)
        self.hosts = {name: lan.host() for name in ("abcd" if heads_fail else "bcd")}
        if heads_fail:
            self.called = lab.node(
                "z", *bound, "--join", lab.run("invite", "--new").stdout, command="client"
            )
        else:
            self.called = lab.node("a", *served, *memory, *bound)
        self.flags = (*memory, "--join", self.called.token(), *served * heads_fail)
        self.workers, self.struck = {}, []
        for name, host in self.hosts.items():
            if name == "d":  # the spare comes late, or the planner might give it a stage
                self.wait()
            flags = (*self.flags, "--bind-ip", host.ip)
            self.workers[name] = lab.start(name, *flags, prefix=host.prefix)

    def wait(self) -> None:
        until(
            lambda: [m["state"] for m in self.called.status()["models"]] == ["ready"], "the model"
        )

    def model(self) -> dict:
        return self.called.status()["models"][0]

    def at_rest(self) -> list[str]:
        """The stages' nodes, once every node is back and the spare has fetched its weights."""
        until(lambda: len(self.called.status()["peers"]) == len(self.hosts), "every node")
        self.wait()
        time.sleep(3)
        return [stage["node"] for stage in self.model()["stages"]]

    @contextmanager
    def broken(self, fault: str, name: str, after: str) -> Iterator[None]:
        node, host = self.workers[name], self.hosts[name]
        self.struck.append(name)
        if fault in SIGNALS:
            node.signal(SIGNALS[fault])
        elif fault == "drain":
            node.process.terminate()
        elif fault in ("crash", "stuck"):
            for stage in node.process.children():
                stage.send_signal(SIGNALS["kill" if fault == "crash" else "freeze"])
        else:
            source = f"saddr {self.hosts[after].ip}" if fault == "cut" else "saddr 0.0.0.0/0"
            host.run(
                "nft 'add table ip cut; add chain cut in { type filter hook input priority 0; }; "
                "add chain cut out { type filter hook output priority 0; }; "
                f"add rule cut in ip {source} drop; add rule cut out ip d{source[1:]} drop'"
            )
        yield
        if fault in ("kill", "drain"):
            node.kill()
            node.start(*self.flags, "--bind-ip", host.ip, prefix=host.prefix)
        elif fault == "freeze":
            node.signal(signal.SIGCONT)
        elif fault in ("partition", "cut"):
            host.run("nft delete table ip cut")
        elif fault == "stuck":
            time.sleep(SHUN_SECONDS)  # until then, the head would not use it as the spare


def plug_in(lan: Lan) -> None:
    """The node that is called runs in this process's own namespace, so its API is on loopback."""
    script = (
        f"ip link add eth0 type veth peer name head netns {lan.switch.keeper.pid}\n"
        f"ip addr add {OWN_IP}/24 dev eth0; ip link set eth0 up; ip link set lo up"
    )
    subprocess.run(["sh", "-ec", script], check=True)
    lan.switch.run("ip link set dev head master lan up")


def ask(mesh: Mesh, on_start=lambda response: None, on_text=lambda text, drafted: None):
    hooks = {"response": [on_start]}
    with httpx.Client(
        base_url=mesh.called.url, timeout=300, event_hooks=hooks, trust_env=False
    ) as c:
        return complete(c, None, MESSAGES, on_text, **ANSWER)


def run(mesh: Mesh, case: str, right: str) -> bool:
    fault, stage, phase = case.split("-")
    names, generation = mesh.at_rest(), mesh.model()["generation"]
    breaking = mesh.broken(fault, names[int(stage)], names[2])
    times = []

    def strike(_: object = None) -> None:
        head = mesh.workers.get(names[0], mesh.called).process
        head.suspend()  # or the answer could end while nft is starting
        breaking.__enter__()
        if stage != "0" or fault == "partition":
            head.resume()
        times.append(time.monotonic())

    def on_text(text: str, drafted: int) -> None:
        if times:
            times.append(time.monotonic())
        elif phase == "decode" and drafted:
            strike()

    answer = ask(mesh, strike if phase == "prefill" else lambda _: None, on_text)
    after = mesh.model()
    breaking.__exit__(None, None, None)
    pause = max(later - earlier for earlier, later in pairwise(times))
    same = answer.text == right
    # Had the answer ended before the fault, it would not have waited for the new stages.
    moved = after["generation"] != generation and after["state"] == "ready"
    print(
        f"{case:20} {'same' if same else 'ANOTHER'} answer,"
        f" {'new' if moved else 'NO NEW'} topology,"
        f" {answer.timings.draft_n_accepted} drafted tokens kept,"
        f" {'>'.join(names)} to {'>'.join(stage['node'] for stage in after['stages'])},"
        f" pause {pause:.1f} s",
        flush=True,
    )
    return same and moved


def run_all(model: str, cases: list[str], heads_fail: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder, Lan() as lan, Lab(Path(folder)) as lab:
        plug_in(lan)
        mesh = Mesh(lab, lan, model, heads_fail)
        mesh.at_rest()
        right, passed = ask(mesh).text, []
        for number, case in enumerate(cases):
            # A node that the head has lost twice is not used again at once.
            if number > 1 and (heads_fail or mesh.struck[-1] in mesh.struck[:-1]):
                mesh.at_rest()
                time.sleep(SETTLE_SECONDS)
            passed.append(run(mesh, case, right))
        if not all(passed):
            print(mesh.called.log())
        subprocess.run(["ip", "link", "delete", "eth0"], check=True)
    return all(passed)


def main(model: str, *cases: str) -> int:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"No such case: {', '.join(unknown)}. There are: {', '.join(CASES)}.")
    passed = True
    for heads_fail in (False, True):
        if chosen := [case for case in cases or CASES if (case in HEAD_CASES) == heads_fail]:
            passed &= run_all(model, chosen, heads_fail)
    return not passed


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if not os.environ.get(ISOLATED):
        os.execvpe(
            "unshare", ["unshare", "-rn", sys.executable, *sys.argv], os.environ | {ISOLATED: "1"}
        )
    sys.exit(main(*sys.argv[1:]))
