"""The real model on two nodes computes each token of a prompt once, and says what it would have."""

from concurrent.futures import ThreadPoolExecutor

from lab import until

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
