"""Files that change under real stages."""

import shutil

from harness.lab import until

QUESTION = "What is the capital of France?"


def test_a_replaced_file_and_a_damaged_blob_change_no_answer(lab, smol, tmp_path):
    path = shutil.copy(smol, tmp_path / "smol.gguf")
    head, worker = lab.split(path, "--ctx-size", 256, "--parallel", 1, "--exact")

    def answer():
        return head.chat(QUESTION, max_tokens=8)["choices"][0]["message"]["content"]

    right = answer()
    (tmp_path / "new").write_bytes(b"not a model")
    (tmp_path / "new").replace(path)
    worker.kill()
    assert answer() == right

    blob = max((worker.cache_dir / "peers").iterdir(), key=lambda each: each.stat().st_size)
    with blob.open("r+b") as file:
        file.write(bytes(1 << 20))
    worker.start()
    until(
        lambda: (
            len((model := head.status()["models"][0])["stages"]) == 2 and model["state"] == "ready"
        )
    )
    assert answer() == right
    assert "damaged, and will be fetched again" in worker.log()

    with blob.open("r+b") as file:  # and now under the running stage
        file.write(bytes(blob.stat().st_size))
    assert answer() == right
    assert "was written to while it was in use" in worker.log()
