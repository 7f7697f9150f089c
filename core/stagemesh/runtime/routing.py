"""Chooses among a model's replicas, by load and by which is likely to hold the prompt's start."""

from collections.abc import Mapping

from stagemesh.requests import Chat, Generate, Request
from stagemesh.status import ModelStatus

REMEMBERED = 4096


class Router:
    def __init__(self) -> None:
        self._homes: dict[int, str] = {}
        """The node that each recent conversation last went to."""

    def choose(self, request: Request, replicas: Mapping[str, ModelStatus]) -> str:
        """One of the nodes in `replicas`. The first wins a tie."""
        key = _conversation(request)
        home = self._homes.pop(key, None)

        def cost(node: str) -> tuple[bool, bool, float]:
            status = replicas[node]
            load = (status.active_requests + status.queued_requests) / max(status.parallel, 1)
            return status.state != "ready", node != home or load >= 1, load

        self._homes[key] = chosen = min(replicas, key=cost)
        if len(self._homes) > REMEMBERED:
            del self._homes[next(iter(self._homes))]
        return chosen


def _conversation(request: Request) -> int:
    """The same for every turn of one conversation."""
    prompt = request.prompt if isinstance(request, Generate) else request.id
    if not isinstance(prompt, Chat):
        return hash((request.caller, request.model, prompt[:256]))
    first = next((m.content for m in prompt.messages if m.role == "user"), "")
    return hash((request.caller, request.model, first))
