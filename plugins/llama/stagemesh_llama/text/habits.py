"""What a chat template accepts, found by rendering small conversations and reading the prompts.

A template's source cannot be trusted to say: some raise on what they cannot take, and others drop
it, or move it to the top.
"""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from stagemesh import Chat, Message, Tool, ToolCall
from stagemesh_llama.binding import NativeError

Render = Callable[[Chat], str]
"""Gives a prompt's text, or raises `NativeError`."""

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_TOOL = Tool(
    "look",
    "Looks it up.",
    {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
)


class Habits:
    """Each question is put to the template once, when a conversation first raises it."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.takes = cache(self._takes)
        self._with_effort = cache(self._render_effort)

    def _takes(self, shape: str, *, tools: bool, any_id: bool = False, named: bool = True) -> bool:
        """Whether a conversation renders with all its text in order. A letter is a message:

        S system, U user, A assistant, E empty assistant, C call, P two calls, T a call's result.
        """
        messages: list[Message] = []
        words: list[str] = []
        unanswered: list[ToolCall] = []

        def word() -> str:
            words.append(f"zq{len(words)}qz")
            return words[-1]

        for letter in shape:
            if letter in "CP":
                for _ in range(1 if letter == "C" else 2):
                    call_id = f"{'call_' * any_id}{len(words):09}"
                    unanswered.append(ToolCall(call_id, _TOOL.name, f'{{"word": "{word()}"}}'))
                messages.append(Message("assistant", tool_calls=tuple(unanswered)))
            elif letter == "T":
                call = unanswered.pop(0)
                messages.append(Message("tool", word(), "", (), call.id, call.name * named))
            elif letter in "AE":
                messages.append(Message("assistant", word() if letter == "A" else ""))
            else:
                messages.append(Message("system" if letter == "S" else "user", word()))
        prompt = self._try(Chat(messages=tuple(messages), tools=(_TOOL,) * tools))
        places = [prompt.find(each) for each in words]
        # Where the opening instruction goes is the template's own affair.
        ordered = places[shape.startswith("S") :]
        return min(places) >= 0 and ordered == sorted(ordered)

    def effort(self, level: str) -> str:
        """The nearest level of reasoning that the template knows. Of two, the higher."""
        if level not in _EFFORTS:
            return level
        prompt, place = self._with_effort(level), _EFFORTS.index(level)
        if not prompt:
            choices = [each for each in _EFFORTS if self._with_effort(each)]
        elif prompt == (ignored := self._with_effort("unknown")):
            # Low, medium or high may be the very level that it falls back on. The rest are not.
            inward = ("low",) if level == "minimal" else _EFFORTS[_EFFORTS.index("high") : place]
            choices = [each for each in inward if self._with_effort(each) not in ("", ignored)]
        else:
            return level
        return min(reversed(choices), key=lambda c: abs(_EFFORTS.index(c) - place), default=level)

    def _render_effort(self, level: str) -> str:
        chat = Chat(messages=(Message("user", "Hello"),))
        return self._try(replace(chat, template_kwargs={"reasoning_effort": level}))

    def _try(self, chat: Chat) -> str:
        try:
            return self._render(chat)
        except NativeError:
            return ""
