"""The grammar or schema that a model's settings give its answers."""

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import RequestError, UsageError
from stagemesh.requests import Sampling
from stagemesh.runtime import disk
from stagemesh.tokenizer import Tokenizer


async def with_form(settings: ModelSettings, tokenizer: Tokenizer) -> ModelSettings:
    """It is read and compiled now, so that a mistake stops the load and not every request."""
    settings = await disk.run(settings.read, abandon=True)
    try:
        if settings.grammar or settings.json_schema:
            (await tokenizer.prepare((), Sampling(**settings.chosen()))).close()
    except RequestError as error:
        raise UsageError(f"In the settings of {settings.model}: {error}") from None
    return settings
