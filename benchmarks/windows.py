"""What a window costs, and whether the window kernels change a model's quality or its bits."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import anyio
import cyclopts
import gguf
import numpy as np
import numpy.typing as npt

from loopback import resolve
from stagemesh import Hardware, Opening, Sampling, StageOptions, Window
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.binding import library
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess

WIDEST = 512
PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
"""The text to read: no model has learnt it by heart."""
GREEDY = Opening(Sampling(temperature=0, seed=0), b"", ())
SAMPLINGS = {
    "greedy": GREEDY.sampling,
    "temperature 1": Sampling(seed=0, ignore_eos=True),
    "temperature 1, top_p 0.95": Sampling(top_p=0.95, seed=0, ignore_eos=True),
}

app = cyclopts.App(help=__doc__)


class Arm:
    """The whole model as a node would run it. With no kernels, upstream may repack its weights."""

    def __init__(self, ref: str, context: int, threads: int, kernels: bool) -> None:
        model = resolve(ref)
        tokenizer = anyio.run(LlamaBackend().tokenizer, model)
        text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
        self.tokens = anyio.run(tokenizer.encode, text)
        if len(self.tokens) < context:
            raise SystemExit(f"The docs have {len(self.tokens)} tokens, and this needs {context}.")
        self.kernels = kernels
        library().sm_use_kernels(kernels)
        options = StageOptions(context=context, slots=1, width=WIDEST, exact=kernels)
        self.token_bytes = sum(assess(model, options).work_bytes)
        layers = range(model.manifest.layers)
        self.stage = NativeStage(model, layers, options, Hardware(threads=threads))

    def run(self, position: int, tokens: Sequence[int], outputs: int) -> float:
        return self.time(Window(0, 0, position, tokens, outputs, GREEDY if outputs else None))

    def time(self, window: Window) -> float:
        library().sm_use_kernels(self.kernels)
        began = time.perf_counter()
        self.stage.run([window], b"")
        return time.perf_counter() - began

    def logits(self, tokens: Sequence[int], width: int) -> Iterator[npt.NDArray[np.float32]]:
        for position in range(0, len(tokens), width):
            window = tokens[position : position + width]
            self.run(position, window, len(window))
            yield from (np.frombuffer(self.stage.logits(n), np.float32) for n in range(len(window)))


@app.command
def cost(ref: str, *widths: int, after: int = 400, threads: int = 2, rounds: int = 7) -> None:
    """Median milliseconds for a window with logits for every token. The arms take turns."""
    widths = widths or (1, 2, 3, 4, 8, 16, 32, 48)
    arms = [Arm(ref, after + max(widths), threads, kernels) for kernels in (False, True)]
    for arm in arms:
        for position in range(0, after, WIDEST):
            arm.run(position, arm.tokens[position : min(position + WIDEST, after)], 0)
    print("width  upstream   kernels  speed-up")
    for width in widths:
        window = arms[0].tokens[after : after + width]
        turns = [[arm.run(after, window, width) for arm in arms] for _ in range(rounds)]
        theirs, ours = (1000 * median(times) for times in zip(*turns, strict=True))
        print(f"{width:5} {theirs:9.1f} {ours:9.1f} {theirs / ours:9.2f}")


@app.command
def bandwidth(ref: str, *, threads: int = 2, rounds: int = 15) -> None:
    """Median milliseconds for one token, and for a plain read of as many bytes as its weights."""
    arm = Arm(ref, WIDEST, threads, kernels=True)
    parts = np.array_split(np.ones(arm.token_bytes, np.uint8), threads)

    def read() -> float:
        began = time.perf_counter()
        list(pool.map(np.max, parts))
        return time.perf_counter() - began

    with ThreadPoolExecutor(threads) as pool:
        turns = [(arm.run(n, arm.tokens[n : n + 1], 1), read()) for n in range(rounds)]
    for name, times in zip(("one token", "plain read"), zip(*turns, strict=True), strict=True):
        seconds = median(times)
        print(f"{1000 * seconds:7.1f}  {arm.token_bytes / seconds / 1e9:5.1f} GB/s  {name}")


@app.command
def sampling(ref: str, *, width: int = 32, threads: int = 2, rounds: int = 21) -> None:
    """Median milliseconds to verify a draft that is all right, by sampling settings."""
    arm = Arm(ref, WIDEST, threads, kernels=True)
    arm.run(0, arm.tokens[:100], 0)
    windows = {}
    for name, settings in SAMPLINGS.items():
        opening, tokens = Opening(settings, b"", ()), [arm.tokens[100]]
        for _ in range(width - 1):
            window = Window(0, 0, 100, tokens, len(tokens), opening)
            tokens = [tokens[0], *arm.stage.run([window], b"").outcomes[0].tokens]
        windows[name] = Window(0, 0, 100, tokens, width, opening)
    turns = [[arm.time(window) for window in windows.values()] for _ in range(rounds)]
    for name, times in zip(windows, zip(*turns, strict=True), strict=True):
        print(f"{1000 * median(times):7.1f}  {name}")


@app.command
def perplexity(ref: str, *, tokens: int = 2048, threads: int = 2) -> None:
    """Perplexity of the text's first tokens, read in windows of 32."""
    results = []
    for kernels in False, True:
        arm = Arm(ref, tokens, threads, kernels)
        rows = zip(arm.logits(arm.tokens[: tokens - 1], 32), arm.tokens[1:tokens], strict=True)
        losses = [np.log(np.exp(row - row[token], dtype=float).sum()) for row, token in rows]
        results.append(np.exp(np.mean(losses)))
    theirs, ours = results
    print(f"upstream {theirs:.4f}, kernels {ours:.4f}: {ours / theirs - 1:+.3%}")


def write_in_floats(source: Path, target: Path) -> None:
    """The same weights as F32, whose products round no activation."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@app.command
def divergence(path: Path, *, texts: int = 16, tokens: int = 128, threads: int = 2) -> None:
    """Mean KL divergence from the same weights with unrounded activations, for a GGUF file."""

    def predictions(ref: Path, kernels: bool) -> Iterator[npt.NDArray[np.float64]]:
        arm = Arm(str(ref), tokens, threads, kernels)
        for start in np.linspace(0, len(arm.tokens) - tokens, texts, dtype=int):
            for row in arm.logits(arm.tokens[start : start + tokens], tokens):
                shifted = row.astype(float) - row.max()
                yield shifted - np.log(np.exp(shifted).sum())

    with tempfile.TemporaryDirectory() as folder:
        write_in_floats(path, floats := Path(folder, "floats.gguf"))
        arms = predictions(floats, True), predictions(path, False), predictions(path, True)
        each = [
            [np.exp(exact) @ (exact - row) for row in rows]
            for exact, *rows in zip(*arms, strict=True)
        ]
    (theirs, ours), errors = np.mean(each, axis=0), np.std(each, axis=0) / len(each) ** 0.5
    print(f"upstream {theirs:.5f} ± {errors[0]:.5f}, kernels {ours:.5f} ± {errors[1]:.5f}")


@app.command
def bits(ref: str, *, threads: int = 2) -> None:
    """Compare the logits of a window of each width up to 512 with those of single tokens."""
    arm = Arm(ref, WIDEST, threads, kernels=True)
    alone = [row.tobytes() for row in arm.logits(arm.tokens[:WIDEST], 1)]
    for width in range(1, WIDEST + 1):
        arm.run(WIDEST - width, arm.tokens[WIDEST - width : WIDEST], width)
        if [arm.stage.logits(n).tobytes() for n in range(width)] != alone[-width:]:
            raise SystemExit(f"The logits differ at width {width}.")
    print(f"The logits are identical at every width from 1 to {WIDEST}.")


if __name__ == "__main__":
    app()
