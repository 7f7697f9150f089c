"""What a frontend asks of the mesh, and the events that come back. All of it can cross a link."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace


class Sampling(Struct, frozen=True, kw_only=True):
    """How the last stage picks each token. The random draw depends only on seed and position."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    """`repeat_penalty` looks at this many tokens, the prompt's included. -1 means all."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    logprobs: int | None = None
    """Report each token's log probability, and this many of the likeliest tokens."""
    ignore_eos: bool = False
    reasoning_budget: int = -1
    """Reasoning is ended after this many tokens, and the answer follows. -1 means no limit."""
    infill: bool = False
    """Apply llama.cpp's `infill` sampler. The fields below are llama.cpp's too."""
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    min_keep: int = 0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    order: str = "edskypmxit"
    """The steps that apply, by their letters: penalties, DRY, top-n-sigma, top-k, typical, top-p,
    min-p, XTC, infill and temperature."""
    grammar: str = ""
    """GBNF that all of the answer must fit. The tokenizer compiles it, or else `json_schema`."""
    json_schema: str = ""
    """As JSON."""

    def looked_at(self, prompt: Sequence[int]) -> Sequence[int]:
        """The end of the prompt, as far back as `repeat_penalty` and DRY look."""
        counts = (
            self.repeat_last_n if self.repeat_penalty != 1 else 0,
            self.dry_penalty_last_n if self.dry_multiplier else 0,
        )
        return prompt if min(counts) < 0 else prompt[max(len(prompt) - max(counts), 0) :]


class Adapter(Struct, frozen=True):
    """A LoRA adapter that the operator has given to a model or a preset."""

    ref: str
    scale: float = 1.0

    def __str__(self) -> str:
        """As `--lora` takes it."""
        return f"{self.ref}:{self.scale}"

    def bare(self) -> "Adapter":
        """For callers: without its folder, or a URL's password and query."""
        return Adapter(self.ref.partition("?")[0].rpartition("/")[2], self.scale)


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


class Image(Struct, frozen=True):
    source: str
    """Its file in base64, bare or as a `data:` URL. Only a model that can see looks at it."""
    param: str
    """Where it is in the caller's body, for errors."""
    at: int = 0
    """How many characters of its message's content precede it."""


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    images: tuple[Image, ...] = ()

    @property
    def parts(self) -> list[str | Image]:
        """Its images, and the text between them."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.content[start : image.at], image]
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part]

    def holding(self, parts: Iterable[str | Image], between: str = "\n") -> "Message":
        """With this content. As in llama.cpp, `between` parts texts, but no image from its text."""
        texts: list[str] = []
        images: list[Image] = []
        length, after_text = 0, False
        for part in parts:
            if isinstance(part, Image):
                images.append(replace(part, at=length))
            else:
                texts.append(between * after_text + part)
                length += len(texts[-1])
            after_text = isinstance(part, str)
        return replace(self, content="".join(texts), images=tuple(images))


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]
    grammar: str = ""
    """For a tool whose one argument is the string `input`: a Lark grammar of that string."""
    strict: bool = False
    """Refuse the request if `parameters` cannot be enforced."""


class Chat(Struct, frozen=True, kw_only=True):
    """A conversation, for the model's chat template."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    schema: dict[str, Any] | None = None
    """A JSON schema that the answer must satisfy."""
    template_kwargs: dict[str, Any] = {}
    strict: bool = True
    """If false, a backend may leave the schema's `uniqueItems` and `oneOf` partly unchecked."""


class Infill(Struct, frozen=True):
    """What lies around a gap in a file, for a model that can fill in the middle."""

    suffix: str
    files: tuple[tuple[str, str], ...] = ()
    """The name and text of other files that may help."""
    line: str = ""
    """The start of the gap's own line, where an editor sends that apart from the prefix."""


class _Request(Struct, frozen=True, kw_only=True, tag=True):
    model: str | None = None
    """A model id. None means the mesh's only model."""
    caller: str = ""
    """Who asks. One caller's text never feeds another's drafts or prefix cache."""
    caller_name: str = ""
    """The caller's name in the log. The runtime sets it."""
    id: str = ""
    """Names the request in logs and traces."""
    keep_alive: float | None = None
    """For a model that was loaded on request: how many seconds it stays idle, from now on.
    Only the operator's is heeded."""
    preset: str = ""
    """The name of the preset that the runtime has applied to it."""
    adapters: tuple[Adapter, ...] = ()
    """Those of the preset that was called, which follow the model's own. The runtime sets them."""
    lora: tuple[tuple[int, float], ...] | None = None
    """The caller's scale for some of all those, by their numbers. The others are then left out."""


class Generate(_Request, frozen=True, kw_only=True):
    """Answered by `Started`, any number of `Delta`, then `Finished`."""

    prompt: Chat | str | tuple[int, ...]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    """0 only brings the prompt into the prefix cache."""
    stop: tuple[str, ...] = ()
    chosen: frozenset[str] | None = None
    """The fields of `sampling` that the caller set. The others yield to the model's defaults.
    None means all of them."""
    infill: Infill | None = None
    """The answer fills a gap, and `prompt` is the text before it."""
    prediction: str = ""
    """Text that much of the answer is expected to repeat. It is a source of drafts, and no more."""
    reuse: bool = True
    """If false, no other request's text feeds its prefix cache or its drafts, and it feeds none."""
    progress: bool = False
    """Put a `Reading` for each chunk of the prompt before the first `Delta`."""
    truncate: bool = False
    """Leave out a chat's oldest turns, or the start of `context`, where it would be refused."""
    context: tuple[int, ...] | None = None
    """An earlier `Finished.context`, to precede the prompt. Unless None, the answer has one too."""


class Embed(_Request, frozen=True, kw_only=True):
    """Answered by one `Embedding` for each input, in order."""

    inputs: tuple[str | tuple[int, ...], ...]
    truncate: bool = False
    """Cut a text that is longer than the context, where it would be refused."""


class Rerank(Embed, frozen=True, kw_only=True):
    """The inputs are documents. Each `Embedding` holds one number: its relevance to the query."""

    query: str
    max_tokens: int | None = None
    """Read no more than this of each document."""
    bounded: bool = False
    """Turn a BERT's score, which has no bounds, into a probability such as Qwen3 gives."""


class Tokenize(_Request, frozen=True, kw_only=True):
    """Answered by one `Tokens`. Given token ids, it only spells them."""

    prompt: Chat | str | tuple[int, ...]
    add_special: bool = False
    parse_special: bool = True
    per_event: int | None = None
    """Answer with as many `Tokens` as it takes to put at most this many in each."""


class Describe(Tokenize, frozen=True, kw_only=True):
    """Answered by one `Description`."""

    prompt: Chat | str | tuple[int, ...] = ()
    loads: bool = True
    """If false, a model that is only stored is not loaded for it."""


Request = Generate | Embed | Rerank | Tokenize | Describe


class Timings(Struct, frozen=True, kw_only=True):
    prompt_n: int
    """Prompt tokens that were computed. `cache_n` more came from the prefix cache."""
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    cache_n: int
    draft_n: int
    draft_n_accepted: int
    speculative_strategy: str


class Logprob(Struct, frozen=True):
    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


class CallDelta(Struct, frozen=True):
    """More of the answer's tool call number `index`. `id` and `name` come once, with the first."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class _Event(Struct, frozen=True, tag=True):
    pass


class Started(_Event, frozen=True):
    """The request is valid and has been admitted."""

    model: str
    prompt_tokens: int


class Reading(_Event, frozen=True, kw_only=True):
    """How far the prompt is, in tokens. After a failure it may go back."""

    total: int
    cache: int
    processed: int
    """With those from the prefix cache."""
    time_ms: int


class Delta(_Event, frozen=True, kw_only=True):
    text: str = ""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    drafted: int = 0
    """How many characters at the start of `text` came from accepted drafts."""


class Finished(_Event, frozen=True, kw_only=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None
    """The stop string that ended the answer."""
    timings: Timings
    accepted_prediction_tokens: int = 0
    """Tokens of `Generate.prediction` that the answer repeated. The others were rejected."""
    rejected_prediction_tokens: int = 0
    reasoning_tokens: int = 0
    """Of those that were generated, and without the tags around them."""
    dropped_messages: int = 0
    """How many `Generate.truncate` left out."""
    context: tuple[int, ...] = ()
    """The tokens of the prompt and the answer."""


class Embedding(_Event, frozen=True):
    vector: tuple[float, ...]
    tokens: int
    model: str = ""


class Tokens(_Event, frozen=True):
    tokens: tuple[int, ...]
    pieces: tuple[bytes, ...]


class Description(_Event, frozen=True, kw_only=True):
    """What a client needs if it writes its own prompts."""

    model: str
    context: int
    sampling: Sampling
    """For a request that sets none."""
    template: str
    bos: str
    eos: str
    prompt: str
    """The text that the template makes of `Describe.prompt`, if that is a chat."""
    adapters: tuple[Adapter, ...] = ()
    """Those that `lora` can choose among, by their numbers. Of each REF it has only the end."""


Event = Started | Reading | Delta | Finished | Embedding | Tokens | Description
