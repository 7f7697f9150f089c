"""The real model on two nodes computes each token of a prompt once, and says what it would have."""

from concurrent.futures import ThreadPoolExecutor

import openai

from harness.lab import until

SYSTEM = " ".join(f"Rule {n}: never say the number {n * 7}." for n in range(24))
SIZES = "--ctx-size", 512


def ask(node, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    reply = node.chat("", messages=messages, max_tokens=6)
    return reply["choices"], reply["timings"]["prompt_n"], reply["usage"]["prompt_tokens"]


def test_a_system_prompt_is_computed_once_and_outlives_both_nodes(lab, smol, tmp_path):
    lock = tmp_path / "lock.json"
    lock.write_text(
        '{"version": 1, "model": "smol", "stages": ['
        '{"node": "a", "layer_start": 0, "layer_end": 15},'
        '{"node": "b", "layer_start": 15, "layer_end": 30}]}'
    )
    disk = "--prefix-cache-disk", "1G"
    flags = "--model", smol, "--split-topology-lock", lock, "--parallel", 4, *SIZES, *disk
    head = lab.node("a", *flags)
    worker = lab.node("b", "--join", head.token(), *disk)
    plain = lab.serve(smol, "--no-prefix-cache", *SIZES)
    head.wait()

    questions = ["Name a fruit.", "What is rule 3?", "Say hello.", "Count to five."]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda question: ask(head, question), questions))
    assert sum(computed for _, computed, _ in replies) < 1.3 * replies[0][2]
    expected = [ask(plain, question)[0] for question in questions]
    assert [text for text, _, _ in replies] == expected

    for node in (head, worker):
        folder = node.cache_dir / "prefixes"
        until(lambda folder=folder: len([*folder.glob("*-" + "?" * 32)]) == 4, "four entries")
    for node in (head, worker):
        node.kill()
    head.start(*flags)
    worker.start(*disk)
    assert ask(head.wait(), questions[1])[:2] == (expected[1], 1)


def test_a_long_prompt_says_how_far_it_is_also_at_a_worker(split):
    (worker,) = [node for node in split.lab.nodes if node is not split]
    client = openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none", max_retries=0)

    def stream(question, **extra):
        messages = [{"role": "system", "content": "Mind your progress. " + SYSTEM}]
        messages.append({"role": "user", "content": question})
        fields = {"model": "smol", "max_tokens": 4, "temperature": 0, "stream": True}
        chunks = list(client.chat.completions.create(messages=messages, extra_body=extra, **fields))
        told = [chunk.prompt_progress for chunk in chunks if "prompt_progress" in chunk.model_extra]
        return told, "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1]

    told, text, last = stream("Say hello.", return_progress=True)
    counts = [each["processed"] for each in told]
    assert len(counts) > 2
    assert counts == sorted(set(counts))
    assert counts[-1] == told[0]["total"] == last.timings["prompt_n"] + last.timings["cache_n"]
    assert stream("Say hello.")[:2] == ([], text)

    told, _, last = stream("Name a fruit.", return_progress=True)
    assert told[-1]["cache"] == last.timings["cache_n"] > 0.9 * told[-1]["total"]


def test_chat_shows_a_terminal_how_far_the_prompt_is(split):
    words = "chat", "--url", split.url, "--max-tokens", 2, "Mind the terminal. " + SYSTEM
    shown = split.lab.run(*words, env={"TTY_COMPATIBLE": "1"}, input="")
    assert "Reading the prompt: " in shown.stderr
    assert "Reading" not in shown.stdout
