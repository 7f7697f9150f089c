"""Text is handled in other processes, within limits, and none of it can hurt the node."""

import gc
from concurrent.futures import ThreadPoolExecutor

import anyio
import gguf
import psutil
import pytest

from harness import upstream
from harness.lab import alive, until
from stagemesh import Chat, Message, RequestError, Sampling
from stagemesh_llama.text import clerks
from stagemesh_llama.text import process as text_process
from stagemesh_llama.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.anyio

# A template is a program, and this one can be told to misbehave.
TEMPLATE = """
{%- if spin is defined %}{% for a in range(9000) %}{% for b in range(9000) %}
{%- for c in range(9000) %}{% endfor %}{% endfor %}{% endfor %}{% endif %}
{%- if grow is defined %}{% set it = namespace(text="a") %}
{%- for _ in range(40) %}{% set it.text = it.text ~ it.text %}{% endfor %}{% endif %}
{%- for message in messages %}{{ message.content }}{% endfor %}"""


def loaded_apart(path, template):
    """A tokenizer, and the process that has its vocabulary."""
    before = set(psutil.Process().children())
    tokenizer = load_tokenizer(path, template)
    (forker,) = set(psutil.Process().children()) - before
    return tokenizer, forker


@pytest.fixture(scope="module")
def wilful(smol):
    return loaded_apart(smol, TEMPLATE)


@pytest.fixture(scope="module")
def thinking(smol):
    """Its answers need a parser."""
    spin = TEMPLATE.partition("{%- if grow")[0]
    return loaded_apart(smol, spin + upstream.template("Qwen-Qwen3-0.6B").read_text("utf-8"))


async def said(prompt, text, final=False):
    delta = await prompt.read([(0, text.encode())], final=final)
    return delta.reasoning, delta.text


def prepare(tokenizer, **kwargs):
    chat = Chat(messages=(Message("user", "Hello"),), template_kwargs=kwargs)
    return tokenizer.prepare(chat, Sampling())


@pytest.mark.parametrize(
    ("fault", "limit", "value", "named"),
    [
        ("spin", "SECONDS", 0.2, "0.2 s of processor time"),
        ("grow", "SMALL_MEMORY", 100 << 20, "100 MiB of memory"),
    ],
)
async def test_a_request_past_a_limit_is_told_which(
    wilful, monkeypatch, fault, limit, value, named
):
    tokenizer, _ = wilful
    monkeypatch.setattr(text_process, limit, value)
    with pytest.raises(RequestError, match=named) as refused:
        await prepare(tokenizer, **{fault: True})
    assert (refused.value.status, refused.value.code) == (400, "limit_exceeded")
    assert (await prepare(tokenizer)).tokens == await tokenizer.encode("Hello")


async def test_others_go_on_beside_endless_work_which_ends_when_its_client_leaves(
    wilful, monkeypatch
):
    tokenizer, forker = wilful
    monkeypatch.setattr(text_process, "SECONDS", 600)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: prepare(tokenizer, spin=True))
        await anyio.wait_all_tasks_blocked()
        (busy,) = until(
            lambda: [each for each in forker.children() if each.cpu_times().user > 0.1], "the work"
        )
        assert (await prepare(tokenizer)).tokens
        tasks.cancel_scope.cancel()
    until(lambda: not busy.is_running(), "its end")


async def test_any_number_of_answers_share_a_few_clerks_which_end_when_idle(thinking, monkeypatch):
    tokenizer, forker = thinking
    monkeypatch.setattr(clerks, "PARSERS_A_CLERK", 4)
    prompts, most = [], 0
    for number in range(40):
        prompts.append(await prepare(tokenizer))
        assert await said(prompts[-1], f"<think>\n{number}") == (f"{number}", "")
        most = max(most, len(forker.children()))
    assert 1 < most <= clerks.MOST_CLERKS

    monkeypatch.setattr(clerks, "IDLE_SECONDS", 0.2)
    until(lambda: len(forker.children()) == 1, "their end")  # though no request has ended
    for prompt in prompts:
        assert await said(prompt, "!</think>Yes", final=True) == ("!", "Yes")
        prompt.close()
    assert not any(desk.parsers for desk in tokenizer.clerks._desks)


async def test_queued_and_refused_requests_take_no_more_clerks(thinking):
    tokenizer, forker = thinking
    before, chat = len(forker.children()), Chat(messages=(Message("user", "Hi"),), schema={})
    queued = [await prepare(tokenizer) for _ in range(10)]
    for _ in range(10):
        with pytest.raises(RequestError, match="ignore_eos"):
            await tokenizer.prepare(chat, Sampling(ignore_eos=True))
    assert len(forker.children()) <= before
    for prompt in queued:
        prompt.close()
    assert not any(desk.parsers for desk in tokenizer.clerks._desks)


async def test_an_answer_goes_on_though_endless_templates_have_taken_its_clerk(
    thinking, monkeypatch
):
    tokenizer, _ = thinking
    monkeypatch.setattr(text_process, "SECONDS", 600)
    prompt = await prepare(tokenizer)
    async with anyio.create_task_group() as tasks:
        for _ in range(clerks.SMALL_AT_ONCE + 1):
            tasks.start_soon(lambda: prepare(tokenizer, spin=True))
        await anyio.wait_all_tasks_blocked()
        assert [desk.slow_callers for desk in tokenizer.clerks._desks if desk.parsers] == [1]
        assert await said(prompt, "<think>\nHm</think>Yes", final=True) == ("Hm", "Yes")
        tasks.cancel_scope.cancel()
    prompt.close()


async def test_lost_processes_are_replaced_though_the_file_is_gone(smol, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(smol)
    tokenizer, forker = loaded_apart(link, None)
    link.unlink()
    tokens = await tokenizer.encode("Hello")
    family = [forker, *forker.children()]
    for process in family:
        process.kill()
    until(lambda: not tokenizer.clerks._forker.alive and not any(map(alive, family)), "their end")
    assert await tokenizer.encode("Hello") == tokens


async def test_clerks_are_used_again_and_end_with_their_tokenizer(smol):
    tokenizer, forker = loaded_apart(smol, upstream.template("Qwen-Qwen3-0.6B").read_text("utf-8"))
    for _ in range(20):
        prompt = await prepare(tokenizer)
        assert (await prompt.read([(0, b"Hi")], final=False)).text == "Hi"
        prompt.close()  # as when a client hangs up
    (clerk,) = forker.children()
    del tokenizer, prompt
    gc.collect()
    until(lambda: not (alive(forker) or alive(clerk)), "their end")


async def test_closing_ends_the_processes_of_a_tokenizer_that_is_still_referred_to(smol):
    tokenizer, forker = loaded_apart(smol, None)
    tokens = await tokenizer.encode("Hello")
    tokenizer.close()
    until(lambda: not alive(forker), "its end")
    assert await tokenizer.encode("Hello") == tokens


async def test_threads_may_encode_at_once(wilful):
    tokenizer, _ = wilful
    texts = [f"Text number {number}" for number in range(50)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(tokenizer.encode_now, texts))
    assert found == [await tokenizer.encode(text) for text in texts]


@pytest.mark.parametrize("splitter", ["gpt-4o", "tekken"])
async def test_a_long_word_is_tokenized_by_splitters_that_recurse(splitter, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(["A", "AA", "\u010a", "<end>"])
    writer.add_token_merges(["A A"])
    writer.add_bos_token_id(3)
    writer.add_eos_token_id(3)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert await load_tokenizer(path, None).encode("A" * 30_000) == [1] * 15_000
