"""Builds a response's output items, and the stream of events that describes them."""

from contextlib import suppress
from typing import Any

import msgspec

from stagemesh import CallDelta, Delta, Finished, RequestError, Started, sse
from stagemesh_openai import logprobs
from stagemesh_openai.free_form import InputReader
from stagemesh_openai.tools import Toolbox

Json = dict[str, Any]

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseEvents:
    def __init__(self, request_id: str, toolbox: Toolbox, fields: Json) -> None:
        self._toolbox = toolbox
        self._request_id = request_id
        self._output: list[Json] = []
        self.response: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": self._output,
            **fields,
        }
        self._open = ""
        """The type of the last item, until it is closed."""
        self._texts: list[str] = []
        self._scores: list[msgspec.Raw] = []
        self._input = InputReader()
        self._unsent: list[bytes] = []
        self._sequence_number = 0

    def take(self) -> bytes:
        """The events since the last time."""
        events, self._unsent = self._unsent, []
        return b"".join(events)

    def start(self, started: Started) -> None:
        self.response["model"] = started.model
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def keep_alive(self) -> bytes:
        """An event, as a comment line does not reset Codex's timer."""
        self._emit("in_progress", response=self.response)
        return self.take()

    def add(self, delta: Delta) -> None:
        for call in delta.calls:
            if not call.name:
                self._extend_call(call.arguments)
        if delta.reasoning:
            if self._open != "reasoning":
                self._begin("reasoning", "rs", summary=[], content=[])
            self._extend("reasoning_text", delta.reasoning, content_index=0)
        if delta.text:
            if self._open != "message":
                self._begin("message", "msg", role="assistant", content=[])
            scores = logprobs.entries(delta.logprobs)
            self._scores += scores
            self._extend("output_text", delta.text, content_index=0, logprobs=scores)
        for call in delta.calls:
            if call.name:
                self._begin_call(call)
                self._extend_call(call.arguments)

    def finish(self, finished: Finished) -> None:
        status = "incomplete" if finished.reason == "length" else "completed"
        self._close(status)
        timings = finished.timings
        prompt = timings.prompt_n + timings.cache_n
        self.response |= {"status": status, "timings": timings}
        self.response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": timings.cache_n, "cache_write_tokens": 0},
            "output_tokens": timings.predicted_n,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": prompt + timings.predicted_n,
        }
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._emit(status, response=self.response)

    def fail(self, error: RequestError) -> bytes:
        self._close("incomplete")
        cause = {"code": "server_error", "message": str(error)}
        self._emit("failed", response=self.response | {"status": "failed", "error": cause})
        return self.take()

    def _begin(self, kind: str, prefix: str, **fields: object) -> None:
        self._close("completed")
        index = len(self._output)
        item = {"id": f"{prefix}_{self._request_id}{index}", "type": kind, "status": "in_progress"}
        self._output.append(item | fields)
        self._open = kind
        self._emit("output_item.added", output_index=index, item=self._output[-1])
        if kind in _PART_TYPES:
            self._emit_for_item("content_part.added", content_index=0, part=self._part(""))

    def _begin_call(self, call: CallDelta) -> None:
        origin = self._toolbox.origin_of(call.name)
        named = {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            named["namespace"] = origin.namespace
        if origin.kind == "custom":
            self._begin("custom_tool_call", "ctc", **named, input="")
            self._input = InputReader()
        elif origin.kind == "tool_search":
            self._begin("tool_search_call", "ts", call_id=call.id, execution="client", arguments={})
        else:
            self._begin("function_call", "fc", **named, arguments="")

    def _extend_call(self, arguments: str) -> None:
        if self._open == "function_call":
            self._extend("function_call_arguments", arguments)
        elif self._open == "tool_search_call":  # the API has no event for a part of these
            self._texts.append(arguments)
        elif text := self._input.read(arguments):
            self._extend("custom_tool_call_input", text)

    def _extend(self, stream: str, text: str, **fields: object) -> None:
        self._texts.append(text)
        self._emit_for_item(f"{stream}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item, text = self._output[-1], "".join(self._texts)
        if self._open == "function_call":
            item["arguments"] = text
            self._emit_for_item("function_call_arguments.done", arguments=text, name=item["name"])
        elif self._open == "custom_tool_call":
            item["input"] = text
            self._emit_for_item("custom_tool_call_input.done", input=text)
        elif self._open == "tool_search_call":
            with suppress(msgspec.DecodeError):  # the token limit fell inside the call
                item["arguments"] = msgspec.json.decode(text)
        else:
            part = self._part(text)
            item["content"] = [part]
            done = f"{part['type']}.done"
            self._emit_for_item(done, content_index=0, text=text, logprobs=self._scores)
            self._emit_for_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._output) - 1, item=item)
        self._open, self._texts, self._scores = "", [], []

    def _part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": self._scores} if self._open == "message" else {}
        return {"type": _PART_TYPES[self._open], "text": text, **more}

    def _emit_for_item(self, name: str, /, **fields: object) -> None:
        index = len(self._output) - 1
        self._emit(name, item_id=self._output[index]["id"], output_index=index, **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        kind = f"response.{name}"
        event = {"type": kind, "sequence_number": self._sequence_number, **fields}
        self._unsent.append(sse(event, kind))
        self._sequence_number += 1
