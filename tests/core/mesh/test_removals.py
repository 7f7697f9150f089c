"""Whole nodes with roles, and removals that race partitions and failovers. To run more:

STAGEMESH_SCHEDULES=10000 pytest tests/core/mesh/test_removals.py
"""

import math
import os
import random
from itertools import combinations

import anyio
import msgspec
import pytest

from core.mesh.cluster import Cluster, model, until
from stagemesh import Limits, RequestError, Role, UsageError, is_signed_by
from stagemesh.runtime.peers.admission import Refusal
from stagemesh.runtime.peers.registry import Registry
from stagemesh.runtime.peers.roster import Bar
from stagemesh.runtime.peers.token import parse_token
from stagemesh.testing import network

SCHEDULES = int(os.environ.get("STAGEMESH_SCHEDULES", 500)) // 250 or 1
REFUSALS = {msgspec.msgpack.encode(Refusal(bar)) for bar in Bar}


async def test_a_worker_computes_a_client_asks_and_neither_does_more(cluster):
    head = await cluster.add("a", model(split=True))
    worker = await cluster.invite("w", "a", role=Role.WORKER)
    client = await cluster.invite("c", "a", role=Role.CLIENT)
    assert await head.ready() == ["a", "w"]
    assert await client.ask(tokens=20).is_right()
    assert (await worker.ask().end()).error.status == 403
    for member in worker, client:
        with pytest.raises((UsageError, RequestError), match=f"is a {member.state.role}"):
            await member.node.load("fake")
        with pytest.raises(UsageError, match="cannot invite"):
            member.node.invite_clients(Limits(), expires=1, ends=1)
    peers = [(each.name, each.role, each.computes) for each in head.node.status().peers]
    assert peers == [("w", "worker", True), ("c", "client", False)]
    assert not client.backend.downloads


@pytest.mark.parametrize("role", [Role.WORKER, Role.CLIENT])
def test_only_an_owner_starts_with_a_model(tmp_path, role):
    async def scenario():
        await cluster.add("a")
        await cluster.invite("b", "a", model(), role=role)

    cluster = Cluster(tmp_path)
    refusal = pytest.RaisesExc(UsageError, match=f"is a {role} .* cannot serve fake")
    with pytest.RaisesGroup(refusal, flatten_subgroups=True):
        cluster.run(scenario)
    assert cluster["b"].state.role == "owner"  # of the mesh that it had


async def test_a_service_can_invite_clients_and_sign_for_its_node(cluster):
    node, other = [(await cluster.add(name)).node for name in "ab"]
    token = node.invite_clients(Limits(parallel=1), expires=5e9, ends=6e9)
    terms = parse_token(token).ticket.invitation.offer.terms
    assert (terms.role, terms.limits.parallel, terms.expires, terms.ends) == ("client", 1, 5e9, 6e9)
    signature = node.sign(b"listing")
    claims = [(node.mesh.id, b"listing"), (node.mesh.id, b"other"), (other.mesh.id, b"listing")]
    found = [is_signed_by(*claim, signature) for claim in (*claims, ("no key", b"listing"))]
    assert found == [True, False, False, False]


async def test_a_removed_head_s_models_are_forgotten(cluster):
    head, other = await cluster.serve("b", model()), cluster["b"]
    await until(other.serving)
    await other.node.registry.remove(head.name)
    status = other.node.status()
    assert (status.models, status.peers, status.lost) == ((), (), {})
    assert (await other.ask().end()).error.status == 404


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_once_a_removal_has_reached_a_member_the_node_gets_nothing(tmp_path, monkeypatch, seed):
    cluster, draw, leaked = Cluster(tmp_path), random.Random(seed), []
    post, accept, reached = network._End._post, Registry.accept, {}

    def stamped(registry, roster):
        for node in roster.outcasts:
            reached.setdefault((registry.state.id, node), anyio.current_time())
        accept(registry, roster)

    def watched(end, message):
        """Its links close in the same instant, though other tasks may have their turn first."""
        late = anyio.current_time() > reached.get((end.owner.id, end.peer), math.inf)
        if late and message is not None and message not in REFUSALS:
            leaked.append((end.owner.host, message[:60]))
        post(end, message)

    async def later(action, *arguments):
        await anyio.sleep(draw.choice([0, 0.002, 0.01, 0.5, 7]) * draw.random())
        await action(*arguments)

    async def cut(pair):
        cluster.network.cut(*pair)
        await anyio.sleep(draw.choice([1, 8]))
        cluster.network.heal(*pair)

    async def restart(member):
        await member.kill()
        await anyio.sleep(draw.choice([0.1, 8]))
        await member.start()

    async def scenario():
        served = model(split=True, split_mode=draw.choice(["layer", "auto"]))
        await cluster.add("a", served)
        await cluster.invite("w", "a", role=Role.WORKER)
        await cluster["a"].ready()
        await cluster.invite("b", "a", served)
        await until(lambda: cluster["b"].state.grant.id in cluster["b"].state.roster.good)
        await cluster.invite("d", "b", served)
        await cluster.invite("c", "a", role=Role.CLIENT)
        await anyio.sleep(2)
        target = draw.choice("aawwbc")
        remover = cluster[draw.choice([each for each in "abd" if each != target])]
        away = draw.choice([each for each in "abdw" if each != remover.name])
        asker = draw.choice([each for each in "abdc" if each not in (target, away)])
        replies = [cluster[name].ask(tokens=80) for name in {asker, target} - {"w", away}]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(later, remover.node.registry.remove, target)
            tasks.start_soon(later, restart, cluster[away])
            for pair in draw.sample(list(combinations("abdwc", 2)), 3):
                tasks.start_soon(later, cut, pair)
        await anyio.sleep(10)

        gone = cluster[target].state.id
        for member in cluster.members.values():
            others = {"w": "abd", "c": "abd"}.get(member.name, "abdwc")
            expected = set() if member.name == target else set(others) - {member.name, target}
            assert {each.name for each in member.node.status().peers} == expected
            assert gone not in member.state.node.members
        assert await cluster[asker].ask(tokens=10).is_right()
        assert target not in cluster[asker].layout()
        for reply in replies:
            reply.scope.cancel()
            await reply.end()
        assert (len(reached), leaked) == (4, [])

    monkeypatch.setattr(network._End, "_post", watched)
    monkeypatch.setattr(Registry, "accept", stamped)
    cluster.run(scenario, seed)
