"""The manual's commands are ones that robertax accepts, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from robertax.cli.parser import parse
from robertax.grid import points_of, read_grid
from robertax.recipes import load_settings
from robertax.tasks.catalog import find_tasks

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def commands(text):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    inline = re.findall(r"`(robertax \w+ [a-z][^`]*)`", text)
    lines = re.findall(r"^ *(?:\w+=\S+ +)*(robertax [^&\n]*)", script, re.MULTILINE) + inline
    return [shlex.split(line, comments=True)[1:] for line in lines]


def test_each_command_parses_and_its_settings_go_together():
    found = [words for page in PAGES.values() for words in commands(page.read_text())]
    assert len(found) > 80
    for words in found:
        options = parse(words)
        overrides = options.get("overrides", {})
        for point in points_of(read_grid(options.get("grid"), overrides)):
            load_settings(options.get("config", "tiny"), overrides | point)
        find_tasks(options.get("task", "classify"))


@pytest.mark.parametrize("name", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = set(
        re.findall(r"^\| \[.*\]\((?:docs/)?(\w+\.md)\)", PAGES["README.md"].read_text(), re.MULTILINE)
    )
    assert listed == set(PAGES) - {"README.md"}
