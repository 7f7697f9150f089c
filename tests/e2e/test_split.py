"""The real model on two nodes, against the same model on one with everything turned off."""

import inspect
import re
import shlex

import psutil

PROMPT = f"```python\n{inspect.getsource(shlex.join)}```\n\nRepeat the code above exactly. "


def test_drafts_and_the_prefix_cache_leave_the_text_as_it_is(lab, smol, split):
    plain = lab.serve(smol, "--speculative-strategy", "disabled", "--no-prefix-cache")
    long = PROMPT + "Change nothing at all. " * 10
    timings = []
    for prompt, temperature in [(long, 0), (long, 0.8), (PROMPT, 0)]:
        fields = {"max_tokens": 40, "temperature": temperature, "seed": 3}
        ours, theirs = split.chat(prompt, **fields), plain.chat(prompt, **fields)
        assert ours["choices"] == theirs["choices"]
        assert theirs["timings"]["draft_n"] == theirs["timings"]["cache_n"] == 0
        timings.append(ours["timings"])
    assert sum(each["draft_n_accepted"] for each in timings) > 0
    assert timings[1]["prompt_n"] == 1
    assert timings[2]["cache_n"] > 50

    fields = {"prompt": "Numbers: 1 2 3 1 2 3 1 2", "n_predict": 24, "seed": 3, "top_k": 40}
    fields |= {"dry_multiplier": 0.8, "xtc_probability": 0.5, "typical_p": 0.9}
    fields["grammar"] = 'root ::= (" " [1-5]){6} ". And that is all there is to say."'
    ours, theirs = (node.http("POST", "/completion", json=fields).json() for node in (split, plain))
    assert re.fullmatch(r"( [1-5]){6}\. And that is all there is to say\.", ours["content"])
    assert (ours["content"], ours["stop_type"]) == (theirs["content"], "eos")

    props = split.http("GET", "/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 2048)

    chat = {"messages": [{"role": "user", "content": "Say this later."}], "max_tokens": 0}
    split.http("POST", "/v1/messages", json=chat).raise_for_status()
    assert split.chat("Say this later.", max_tokens=1)["timings"]["prompt_n"] == 1


def test_a_worker_with_half_the_layers_stores_and_maps_little_more_than_half(lab, smol, tmp_path):
    lock = tmp_path / "lock.json"
    lock.write_text(
        '{"version": 1, "model": "smol", "stages": ['
        '{"node": "a", "layer_start": 0, "layer_end": 15},'
        '{"node": "b", "layer_start": 15, "layer_end": 30}]}'
    )
    _, worker = lab.split(smol, "--split-topology-lock", lock, "--ctx-size", 256)
    stored = sum(path.stat().st_size for path in worker.cache_dir.rglob("*") if path.is_file())
    (stage,) = psutil.Process(worker.process.pid).children()
    mapped = sum(m.size for m in stage.memory_maps() if m.path.startswith(str(worker.cache_dir)))
    assert 0.5 < stored / smol.stat().st_size < 0.65
    assert 0.5 < mapped / smol.stat().st_size < 0.65
