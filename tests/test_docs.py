import inspect
import re
import shlex

import pytest
from support import ROOT, run

import nestsave
from nestsave.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("spec/**/*.md"))]


def program(page):
    """A page's Python blocks and `nestsave` commands, in order."""
    parts = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            parts.append(block)
        elif language == "sh":
            commands = [shlex.split(line, comments=True) for line in block.splitlines() if line.startswith("nestsave ")]
            parts += [f"subprocess.run([sys.executable, '-m', *{command}], check=True)" for command in commands]
    return "\n".join(parts)


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run(f"import os, subprocess, sys\nos.chdir(sys.argv[1])\n{program(page)}", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_has_each_public_name_with_its_signature():
    stated = dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    assert sorted(stated) == sorted(nestsave.__all__)
    for name, text in stated.items():
        if text or name.islower():
            parameters = inspect.signature(getattr(nestsave, name)).parameters.values()
            bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
            assert text == str(bare)


def test_the_command_reference_has_each_option():
    page = (ROOT / "docs/cli.md").read_text()
    for name, command in main.commands.items():
        assert f"\n## {name}\n" in page
        options = [option for option in command.params if option.opts[0].startswith("-")]
        flags = {max(option.opts + option.secondary_opts, key=len) for option in options}
        assert flags - set(re.findall(r"--[\w-]+", page)) == set()


def test_the_readme_lists_each_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
