"""Exceptions that no code expects, raised where a bug or a bad plugin could raise one."""

from contextlib import contextmanager
from unittest import mock

from stagemesh.decoding.answer import Answer
from stagemesh.decoding.frames import Inbox
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.runtime.models.placing import Placer
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.membership import Membership
from stagemesh.runtime.peers.switchboard import Switchboard
from stagemesh.runtime.serving.ties import Ties
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.testing import FakeBackend
from stagemesh.testing.language import FakeTokenizer
from stagemesh.testing.share import FakeShare
from stagemesh.testing.stage import FakeStage

IN_AN_ANSWER = [
    (FakeTokenizer, "prepare"),
    (Answer, "add"),
    (Scheduler, "add"),
    (Scheduler, "next_frame"),
    (Scheduler, "settle"),
    (Inbox, "put"),
    (Inbox, "finish"),
    (FakeStage, "run"),
    (Channel, "send"),
    (Channel, "receive"),
]
IN_A_LOAD = [
    (Membership, "_hear"),
    (Membership, "_compose"),
    (Switchboard, "dial"),
    (FakeBackend, "resolve"),
    (FakeBackend, "tokenizer"),
    (FakeBackend, "assess"),
    (FakeBackend, "stage"),
    (Placer, "place"),
    (Transfers, "holdings"),
    (Transfers, "fetch"),
    (ModelStore, "locate"),
]
IN_SHARES = [(FakeShare, "_part"), (FakeBackend, "shared_stage"), (Ties, "mates")]


class InjectedError(Exception):
    pass


@contextmanager
def sabotaged(owner, name, *, after=0, times=1):
    """On any node, the method works `after` times and then raises. Gives a list of the errors."""
    original, calls, raised = getattr(owner, name), [], []

    def method(*arguments, **options):
        calls.append(None)
        if after < len(calls) <= after + times:
            raised.append(InjectedError(f"in {owner.__name__}.{name}"))
            raise raised[-1]
        return original(*arguments, **options)

    with mock.patch.object(owner, name, method):
        yield raised
