"""Starts a node with several models again and again, and has each model answer every time.

python benchmarks/starts.py MODEL MODEL MODEL [--times 50]
"""

import sys
import tempfile
from pathlib import Path

import cyclopts

from harness.lab import Lab


def main(*models: str, times: int = 50) -> None:
    """The first start finds an empty store. It stops at the first start that fails."""
    flags = [word for model in models for word in ("--model", model)]
    flags += ["--ctx-size", "256", "--parallel", "1"]
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        node = lab.start("a", *flags)
        for number in range(1, times + 1):
            served = [model["id"] for model in node.wait().status()["models"]]
            counts = [node.chat("Hi", model=name, max_tokens=1)["usage"] for name in served]
            if len(counts) != len(models) or "Traceback" in node.log():
                sys.exit(f"Start {number} failed:\n{node.log()}")
            print(f"Start {number}: {', '.join(served)} answered", flush=True)
            node.kill()
            if number < times:
                node.start(*flags)


if __name__ == "__main__":
    cyclopts.run(main)
