import openai
import pytest

from harness.parrot import qwen, serving


@pytest.fixture
def parrot(smol):
    return qwen(smol)


@pytest.fixture
async def http(parrot):
    async with serving(parrot) as client:
        yield client


@pytest.fixture
async def client(http):
    """The official SDK, which here also checks every answer against its own types."""
    async with openai.AsyncOpenAI(
        base_url=f"{http.base_url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=True,
    ) as client:
        yield client
