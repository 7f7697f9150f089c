"""Each field of the official SDKs' types and of llama-server is read, refused, or harmless."""

import re
from typing import Literal, get_args, get_origin

import ollama._types as ollama
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as BetaMessage
from anthropic.types.message_create_params import MessageCreateParamsStreaming as Message
from msgspec import inspect
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.embedding_create_params import EmbeddingCreateParams as Embedding
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Response
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from harness import upstream
from stagemesh_anthropic.body import Body
from stagemesh_ollama import embedding, generating
from stagemesh_openai import chat, completions, continuing, embeddings, responses
from stagemesh_openai.unsupported import EVERYWHERE

HARMLESS = {
    "accounts, storage and tracing": """user metadata store safety_identifier service_tier
        storage_routing access_programs billing_policy inference_geo user_profile_id workspace_id
        diagnostics betas speed server_timeout_minutes""",
    "caching, which needs no asking": """cache_control prompt_cache_key prompt_cache_retention
        prompt_cache_breakpoint prompt_cache_options prompt_cache_options.mode
        prompt_cache_options.ttl prompt_cache_options.comparison_response_id""",
    "the stream's pace and padding": "include_obfuscation stream_options eager_input_streaming",
    "it applies only with something that is refused": """background_options max_tool_calls
        fallbacks fallback_credit_token resumption.token toolset_name caller""",
    "what is too long is a 400": "truncation",
    "all is shown, where less was asked for": """detail defer_loading reasoning.summary
        reasoning.generate_summary""",
    "it describes an earlier answer or the client's own work": """input.status input.phase
        annotations input.content.logprobs encrypted_content async output_schema input.execution
        block_binding""",
    "a label, or what the value itself shows": """json_schema.name format.name format.type
        tool_calls.type media_type tool_changes.tool.type tools.type""",
    "an image that is not in the request is a 400": "file_id",
    "Ollama's runner, which is the node's settings here": "options",
}
ENDINGS = tuple(f".{name}" for names in HARMLESS.values() for name in names.split())
READ = {
    *("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal", "content"),
    *("image_url", "input_image", "image", "base64", "url", "document", "search_result"),
    *("function", "custom", "namespace", "tool_search", "allowed_tools", "grammar"),
    *("message", "reasoning", "function_call", "function_call_output", "custom_tool_call"),
    *("custom_tool_call_output", "tool_search_call", "tool_search_output", "additional_tools"),
    *("configuration_update", "current_time_reminder", "json_schema", "json_object"),
    *("thinking", "tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
    *("tool_definition", "compaction", "enabled", "disabled", "adaptive", "between_tools"),
    *("auto", "any", "tool", "none", "clear_thinking_20251015", "thinking_turns", "all"),
}
"""Types of object. Any other is refused or left out as a whole, so its fields do not matter."""
ROUTES = [
    (Chat, chat._Body, {*EVERYWHERE, *chat._UNSUPPORTED}),
    (Completion, completions._Body, {*EVERYWHERE, "best_of"}),
    (Response, responses._Body, {*EVERYWHERE, *responses._UNSUPPORTED}),
    (Embedding, embeddings._Body, ()),
    (Message, Body, ()),
    (BetaMessage, Body, ()),
    (ollama.ChatRequest, generating._ChatBody, ()),
    (ollama.GenerateRequest, generating._GenerateBody, ()),
    (ollama.EmbedRequest, embedding._Body, ()),
]


def objects(hint):
    """The fields of each kind of object that an SDK's type allows."""
    if is_typeddict(hint):
        yield hint, get_type_hints(hint)
    elif isinstance(hint, type) and not get_origin(hint) and issubclass(hint, BaseModel):
        yield hint, {name: field.annotation for name, field in hint.model_fields.items()}
    elif get_origin(hint) is not Literal:
        for argument in get_args(hint):
            yield from objects(argument)


def literals(hint):
    nested = (value for argument in get_args(hint) for value in literals(argument))
    return set(get_args(hint) if get_origin(hint) is Literal else nested)


def declared(kind):
    """The fields that one of our types reads. None if it takes its value whole."""
    match kind:
        case inspect.StructType():
            return {field.encode_name: field.type for field in kind.fields}
        case inspect.ListType():
            return declared(kind.item_type)
        case inspect.UnionType():
            found = [fields for each in kind.types if (fields := declared(each))]
            return {name: own for fields in found for name, own in fields.items()} or None


def unread(hint, ours, path, seen):
    for kind, theirs in objects(hint) if (fields := declared(ours)) else ():
        types = literals(theirs.get("type"))
        if (kind, id(ours)) not in seen and (not types or types & READ):
            seen.add((kind, id(ours)))
            for name, each in theirs.items():
                if name in fields:
                    yield from unread(each, fields[name], f"{path}.{name}", seen)
                else:
                    yield f"{path}.{name}"


@pytest.fixture(scope="module")
def ignored():
    return {
        path
        for theirs, ours, refused in ROUTES
        for path in unread(theirs, inspect.type_info(ours), theirs.__name__, set())
        if path.partition(".")[2] not in refused
    }


def test_every_field_of_the_sdks_is_read_refused_or_harmless(ignored):
    assert sorted(path for path in ignored if not path.endswith(ENDINGS)) == []


def test_each_harmless_field_is_in_the_locked_sdks(ignored):
    assert [name for name in ENDINGS if not any(path.endswith(name) for path in ignored)] == []


HARMLESS_IN_LLAMA_CPP = {
    "the server's own work": """verbose timings_per_token sse_ping_interval n_cache_reuse
        backend_sampling reasoning_control""",
    "a context is never shifted": "n_keep n_discard",
    "it applies only with something that is refused": """mirostat_tau mirostat_eta adaptive_decay
        grammar_triggers""",
}


@pytest.mark.parametrize(
    ("route", "others"),
    [
        (chat, "continue_final_message"),  # checked against the messages
        (completions, "continue_final_message"),
        (responses, "continue_final_message stream_options return_progress"),
        (continuing, "continue_final_message echo"),
    ],
)
def test_every_field_of_llama_server_is_read_refused_or_harmless(route, others):
    source = (upstream.source() / "tools/server/server-schema.cpp").read_text("utf-8")
    source = re.sub(r"(?s)#if 0.*?#endif|//[^\n]*", "", source.partition("eval_llama_cmpl")[0])
    theirs = set(re.findall(r'(?:add\(\(new field_\w+|add_alias)\("(\w+)"', source))
    ours = {*declared(inspect.type_info(route._Body)), *EVERYWHERE, *route._UNSUPPORTED}
    assert len(theirs) > 60
    assert theirs - ours == {*" ".join([*HARMLESS_IN_LLAMA_CPP.values(), others]).split()} - ours
