"""A client node's request, as its head takes it. Nothing in it is taken on the client's word."""

from msgspec.structs import replace

from stagemesh.callers import Caller
from stagemesh.errors import RequestError
from stagemesh.requests import Generate, Request, Tokenize
from stagemesh.runtime.answering.metering import as_asked_by
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.peers.roster import Standing

STRANGERS = "/strangers"
LEAST_PER_EVENT = 256
"""A head holds the events that have not been read, and each costs far more than its tokens."""
NAME_CHARACTERS = 64
"""Of the names that a client chooses, and that the log would repeat."""


def caller_of(client: Standing) -> Caller:
    if client.listed:  # a stranger with an account of its own would just take a new key
        return Caller(id=client.node, name=STRANGERS, account=STRANGERS, limits=client.limits)
    name = f"{client.name[:NAME_CHARACTERS]}/{client.node[:8]}"
    return Caller(id=client.node, name=name, account=f"/{client.node}", limits=client.limits)


def distrusted(
    caller: Caller, request: Request, transcript: Transcript
) -> tuple[Request, Transcript]:
    """Of an earlier head's beginning only the seed is kept. This head makes the rest again."""
    request = replace(as_asked_by(caller, request), id=request.id[:NAME_CHARACTERS])
    if isinstance(request, Tokenize) and (request.per_event or LEAST_PER_EVENT) < LEAST_PER_EVENT:
        raise RequestError(f"per_event must be at least {LEAST_PER_EVENT} at a client node.")
    if isinstance(request, Generate) and transcript.beginning:
        sampling = replace(request.sampling, seed=transcript.beginning.sampling.seed)
        return replace(request, sampling=sampling), Transcript(
            transcript.weights, None, transcript.steps
        )
    return request, Transcript(transcript.weights)
