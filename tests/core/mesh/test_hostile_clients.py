"""Whatever a client sends, a head stays up, holds no more than before, and answers others."""

import os
import random
from contextlib import aclosing, suppress

import anyio
import msgspec
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from core.mesh.cluster import PROMPT, SEEDED, chat, model
from stagemesh import Embed, Generate, LinkError, RequestError, Role
from stagemesh.decoding.steps import Step
from stagemesh.runtime.answering import attachments
from stagemesh.runtime.answering.forwarding import PURPOSE, Asked, Demanded
from stagemesh.runtime.answering.transcript import Beginning, Transcript
from stagemesh.runtime.peers import allowance
from stagemesh.runtime.peers.admission import Proof
from stagemesh.runtime.peers.channel import PROTOCOL
from stagemesh.runtime.peers.contact import Beat, Greeting, Hello
from stagemesh.runtime.peers.grants import Statement
from stagemesh.testing.transport_suite import listen

SEEDS = range(int(os.environ.get("STAGEMESH_SCHEDULES", 500)) // 500 or 1)
ODD = [
    *(None, True, "", "fake", "x" * 5000, b"", bytes(32), b"\xc1\x20", [], [[]], {}, {"a": 1}),
    *(0, -1, 257, 2**31, 2**63, -(2**63), 0.5, 1e308, float("nan"), float("inf"), [-1], [2**40]),
]


def spoilt(message, draw):
    """With one part of it replaced, or now and then one byte."""

    def parts(value):
        keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
        for key in list(keys)[:24]:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from parts(value[key])

    tree = [msgspec.msgpack.decode(msgspec.msgpack.encode(message))]
    if draw.random() < 0.9:
        holder, key = draw.choice(list(parts(tree)))
        holder[key] = draw.choice(ODD)
        return msgspec.msgpack.encode(tree[0])
    encoded = bytearray(msgspec.msgpack.encode(message))
    encoded[draw.randrange(len(encoded))] = draw.randrange(256)
    return bytes(encoded)


async def is_unharmed(cluster, head, roster, logs):
    await anyio.sleep(2)
    assert [entry for entry in logs if entry["log_level"] == "error"] == []
    assert head.state.roster is roster
    membership = head.node.mesh.membership
    assert (len(membership.allowance._held), membership.allowance._waiting) == (0, [])
    assert not any(contact.serving for contact in membership._contacts.values())
    right = await head.ask(tokens=5).is_right()
    await anyio.sleep(1)
    assert cluster.leaks() == []
    return right


@pytest.mark.parametrize("seed", SEEDS)
async def test_malformed_calls(cluster, seed):
    head, draw = await cluster.serve("", model()), random.Random(seed)
    client = await cluster.invite("c", "a", role=Role.CLIENT)
    await anyio.sleep(1)
    request = Generate(model="fake", prompt=PROMPT[:9], sampling=SEEDED, max_tokens=3)
    weights = head.node.advert().models["fake"].weights
    begun = Transcript(weights, Beginning((104, 105), SEEDED), [Step(tokens=(106,))])
    usual = [
        *(Asked(request, each) for each in (Transcript(), begun)),
        Asked(Embed(model="fake", inputs=("a",)), Transcript()),
        Demanded("fake"),
    ]
    roster, generation, replies = head.state.roster, head.model().generation, set()
    with capture_logs() as logs:
        for _ in range(150):
            async with aclosing(await client.node.mesh.connect(head.state.id, PURPOSE)) as link:
                with suppress(LinkError), anyio.move_on_after(0.3):
                    await link.send(spoilt(draw.choices(usual, [3, 5, 1, 1])[0], draw))
                    while True:
                        replies.add(msgspec.msgpack.decode(await link.receive())["type"])
        assert await is_unharmed(cluster, head, roster, logs)
    assert (head.model().generation, replies) == (generation, {"Told", "Refused", "Done"})


@pytest.mark.parametrize("seed", SEEDS)
async def test_malformed_greetings_proofs_and_heartbeats(cluster, seed):
    head, draw = await cluster.serve("", model()), random.Random(seed)
    client = await cluster.invite("c", "a", role=Role.CLIENT)
    await anyio.sleep(1)
    await client.kill()
    state, roster = client.state, head.state.roster
    known = state.roster.plus(records=[state.signed(Statement("key", "1", b""))])
    news = known.shown_to(Role.OWNER, b"")
    proof = Proof(state.grant, state.roster.shown_to(Role.CLIENT, state.grant.node))
    gossip = {state.id: ("memory://trap:1",)}
    beat = Beat(b"advert", {"a": 1.0}, gossip, news, calls={1: "stage"}, echo=0.0, route="a")
    usual = Greeting(), proof, Hello("c", "0", PROTOCOL, b""), beat, beat
    with capture_logs() as logs:
        async with listen(cluster.network.spec("c"), state.secret, key=state.node.key) as raw:
            for _ in range(80):
                messages = list(map(msgspec.msgpack.encode, usual))
                at = draw.choice([0, 1, 1, 1, 2, 3, 4])
                messages[at] = spoilt(usual[at], draw)
                async with aclosing(await raw.connect("memory://a:1")) as link:
                    with suppress(LinkError):
                        for message in messages:
                            await link.send(message)
                    await anyio.sleep(0.01)
                    assert not head.node.mesh.members()
                    msgspec.json.encode(head.node.status())
        assert await is_unharmed(cluster, head, roster, logs)
    assert not head.state.node.members


async def test_a_clients_photos_pass_where_so_much_text_would_not(cluster, monkeypatch):
    head = await cluster.serve("", model(mmproj="eyes"))
    client = await cluster.invite("c", "a", role=Role.CLIENT)
    await anyio.sleep(1)
    monkeypatch.setattr(allowance, "LONGEST", 200_000)
    monkeypatch.setattr(allowance, "CLIENT_BYTES", 1_000_000)
    monkeypatch.setattr(attachments, "MAX_TEXT_BYTES", 0)
    roster, small = head.state.roster, chat(PROMPT, b"a cat")
    (said,), (image,) = small.messages, small.messages[0].images
    padded = replace(image, source=("\n" * 100_000).join(image.source))
    photo = replace(small, messages=(replace(said, images=(padded,)),))
    for _ in range(2):  # there is room for one at a time, and it comes back
        replies = [await each.end() for each in [client.ask(photo, 20) for _ in range(2)]]
        assert {getattr(each.error, "status", each.text) for each in replies} == {
            429,
            (await head.ask(small, 20).end()).right,
        }
    with pytest.raises(RequestError, match="apart from its images"):
        async with client.node.call(Generate(model="fake", prompt="a" * (3 << 20))) as events:
            await anext(events)

    request = Generate(model="fake", prompt=chat(PROMPT, b""))
    with capture_logs() as logs:
        for lengths, replies in ((1, 1), 0), ((-1,), 0), ((2**40,), 0), ((3,), 1):
            async with aclosing(await client.node.mesh.connect(head.state.id, PURPOSE)) as link:
                await link.send(msgspec.msgpack.encode(Asked(request, Transcript(), lengths)))
                for _ in range(replies):
                    await link.receive()
                    await link.send(b"QUJD")
                with anyio.fail_after(1), pytest.raises(LinkError):
                    await link.receive()
        assert await is_unharmed(cluster, head, roster, logs)
