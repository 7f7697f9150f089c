"""The manual's settings and examples are held to the code.

After changing a setting, rewrite the tables with `python tests/test_manual.py`.
"""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from harness.chart import chart
from stagemesh.cli.flags import describe
from stagemesh.cli.main import application
from stagemesh.config import sources
from stagemesh.config.merge import merge
from stagemesh.config.options import Topic
from stagemesh.config.settings import SETTINGS
from stagemesh.placement.described import parse_machines
from stagemesh.runtime.plugins import load_plugins

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGURATION = ROOT / "docs/configuration.md"
HEADING = "\n## Settings\n"


def tables():
    lines = []
    for topic in Topic:
        lines += ["", f"### {topic.value}", "", "| Flag | Key | Meaning | Default |"]
        lines += ["|---|---|---|---|"]
        for setting in (each for each in SETTINGS.values() if each.option.topic is topic):
            flags = [f"{setting.flags[0]} {setting.option.metavar}".strip()]
            flags += setting.flags[1:] + setting.negative_flags
            names = [", ".join(f"`{name}`" for name in each) for each in (flags, setting.keys)]
            lines.append(f"| {' | '.join([*names, describe(setting), setting.shown_default])} |")
    return "\n".join([*lines, ""])


def blocks(languages):
    pattern = re.compile(rf"^ *```(?:{languages})\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
    return [(page, text) for page in PAGES for text in pattern.findall(page.read_text("utf-8"))]


def config_examples():
    for page, text in blocks("toml"):
        if "[[machines]]" in text:
            continue
        if not tomllib.loads(text).keys() & {"project", "build-system", "tool", "model_providers"}:
            yield pytest.param(text, id=page.name)


def command_examples():
    for page, text in blocks("sh|bash|shell|console"):
        for line in text.replace("\\\n", " ").splitlines():
            if found := re.match(r"\s*(?:\$ )?(?:\w+=\S+ )*mesh ([^|<>&;]+)", line):
                words = shlex.split(re.sub(r"\$\(.*?\)", "X", found[1]), comments=True)
                yield pytest.param(words, id=f"{page.name}: {words[0]}")


def test_the_tables_are_those_of_the_declarations():
    assert CONFIGURATION.read_text("utf-8").partition(HEADING)[2] == tables()


@pytest.mark.parametrize("text", list(config_examples()))
def test_every_config_example_is_accepted(text, tmp_path, monkeypatch):
    monkeypatch.setattr("stagemesh.config.merge.read_text", lambda *_: "a token")
    (tmp_path / "mesh.toml").write_text(text, "utf-8")
    file = sources.from_file(tmp_path / "mesh.toml")
    # The tutorial's plugin is installed only by the tutorial's own test.
    file.plugins.pop("example", None)
    settings = merge(file, {}, load_plugins(file.plugins), {})
    assert len(settings.models) == text.count("[[models]]")


def test_the_example_of_described_machines_is_accepted():
    (text,) = [text for _, text in blocks("toml") if "[[machines]]" in text]
    assert [node.name for node in parse_machines(text)] == ["desk"]


@pytest.mark.parametrize("words", list(command_examples()))
def test_every_command_example_is_understood(words):
    command, _, _ = application(words).parse_args(words, print_error=False, exit_on_error=False)
    assert callable(command)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, link)
        for page in (*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md")
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", re.sub(r"`[^`]*`", "", prose(page)))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_chart_is_that_of_the_table():
    drawn = chart((ROOT / "docs/performance.md").read_text("utf-8"))
    assert drawn == (ROOT / "docs/performance.svg").read_text("utf-8")


if __name__ == "__main__":
    start = CONFIGURATION.read_text("utf-8").partition(HEADING)[0]
    CONFIGURATION.write_text(start + HEADING + tables(), "utf-8")
