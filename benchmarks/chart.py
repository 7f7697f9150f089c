"""Draws docs/performance.svg from the race table in docs/performance.md."""

from pathlib import Path

from harness.chart import chart

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
