"""A request's prompt at its model's head: to tokens and tiles, or refused as too long."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from stagemesh.decoding.tiles import Placed
from stagemesh.errors import RequestError
from stagemesh.proposer import Brief
from stagemesh.requests import Chat, Generate, Infill, Sampling
from stagemesh.runtime.answering import images
from stagemesh.runtime.answering.limits import check_images
from stagemesh.runtime.answering.transcript import Beginning
from stagemesh.runtime.models.served import Served
from stagemesh.tokenizer import Prompt
from stagemesh.windows import Tile

_SAMPLE_CHARACTERS = 250_000


@asynccontextmanager
async def prepared(
    served: Served, given: Chat | str | Sequence[int], sampling: Sampling, caller: str
) -> AsyncIterator[tuple[Prompt, Sequence[int], Sequence[Placed]]]:
    """The prompt, its tokens once its images have been spread over them, and their tiles."""
    tokenizer, laid_out, rows = served.tokenizer, [], 0
    if isinstance(given, Chat) and (shown := [i for m in given.messages for i in m.images]):
        if projecting := served.projecting:
            check_images(len(shown))
            for image in shown:
                picture = await images.picture(image, caller)
                laid_out.append((picture, layout := await projecting.lay_out(picture)))
                rows += sum(part.rows if isinstance(part, Tile) else 1 for part in layout)
                if rows >= served.context:
                    raise _too_long(served, rows, image.param, f", in images up to {image.param}")
        else:
            given = images.without_images(given, served.id)
    with closing(await tokenizer.prepare(given, sampling)) as prompt:
        if laid_out:
            *_, space = await tokenizer.encode(" ")
            yield prompt, *images.spread(prompt.tokens, laid_out, space)
        else:
            yield prompt, prompt.tokens, ()


async def brief(served: Served, request: Generate, beginning: Beginning) -> Brief:
    chat = request.prompt if isinstance(request.prompt, Chat) else Chat(messages=())
    await _refuse_if_huge(served, request.prediction, "prediction")
    predicted = await served.tokenizer.encode(request.prediction) if request.prediction else ()
    return Brief(
        prompt_length=len(beginning.prompt),
        sampling=beginning.sampling,
        tools=chat.tools,
        schema=chat.schema,
        prediction=predicted,
    )


async def around(
    served: Served, prompt: Chat | str | Sequence[int], infill: Infill | None, param: str
) -> Chat | str | Sequence[int]:
    """The prompt, with the text around its gap if it has one."""
    await _refuse_if_huge(served, prompt, param)
    if infill is None:
        return prompt
    if not isinstance(prompt, str):
        message = "A suffix needs a text prompt, and a model that can fill in the middle."
        raise RequestError(message, code="unsupported_parameter", param="suffix")
    return await served.tokenizer.infill(prompt, infill)


def check_length(served: Served, tokens: Sequence[int], param: str) -> None:
    if not tokens:
        raise RequestError(f"{param} is empty.", param=param)
    if len(tokens) >= served.context:
        raise _too_long(served, len(tokens), param)


async def _refuse_if_huge(served: Served, prompt: Chat | str | Sequence[int], param: str) -> None:
    """Megabytes take seconds to tokenize, and their start is enough to tell."""
    if isinstance(prompt, Chat):
        prompt = "".join(message.content for message in prompt.messages)
    size = max(_SAMPLE_CHARACTERS, 8 * served.context)
    if isinstance(prompt, str) and len(prompt) > 2 * size:
        sample = await served.tokenizer.encode(prompt[:size], parse_special=True)
        if len(sample) > served.context:
            raise _too_long(served, len(sample) * len(prompt) // size, param, ", at an estimate")


def _too_long(served: Served, tokens: int, param: str, how: str = "") -> RequestError:
    # Agents look for these words of OpenAI's and Anthropic's, and then shorten the history.
    most = min(served.context, tokens - 1)  # a prompt that fills it leaves no answer
    return RequestError(
        f"This model's maximum context length is {served.context} tokens, and the "
        f"prompt is too long: {tokens} tokens > {most} maximum{how}. "
        "Shorten it, or raise --ctx-size.",
        code="context_length_exceeded",
        param=param,
    )
