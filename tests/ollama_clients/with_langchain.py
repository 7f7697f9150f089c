"""usage: python with_langchain.py CHECK URL"""

import operator
import sys
from functools import reduce
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel


@tool
def read(path: str) -> str:
    """Read a file."""
    return {"a.py": "print(1)", "b.py": "print(2)"}[path]


class Capital(BaseModel):
    city: Literal["Paris"]


def tools(url):
    chat = ChatOllama(model="parrot", base_url=url, reasoning=True).bind_tools([read])
    hello = [HumanMessage("Hello")]
    for answer in (chat.invoke(hello), reduce(operator.add, chat.stream(hello))):
        assert answer.additional_kwargs["reasoning_content"].strip() == "Hm."
        assert answer.content.strip() == "Sure."
        assert [call["args"]["path"] for call in answer.tool_calls] == ["a.py", "b.py"]
    chat.invoke([*hello, answer, *map(read.invoke, answer.tool_calls)])


def model(url):
    chat = ChatOllama(
        model="smol", base_url=url, temperature=0, num_predict=40, validate_model_on_init=True
    )
    answer = chat.invoke(question := "What is the capital of France?")
    assert "Paris" in answer.content
    assert 0 < answer.usage_metadata["output_tokens"] <= 40
    assert "".join(part.content for part in chat.stream(question)) == answer.content
    assert chat.with_structured_output(Capital).invoke(question) == Capital(city="Paris")
    assert len(OllamaEmbeddings(model="smol", base_url=url).embed_query("one")) == 576


{"tools": tools, "model": model}[sys.argv[1]](sys.argv[2])
