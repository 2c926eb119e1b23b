"""The manual's examples run, and print what it says."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer.main

from faultlab.cli import app
from faultlab.protocol import events
from tests.support import ROOT

BLOCK = re.compile(
    r'^```(?:\w+ title="(?P<file>[^"]+)"|(?P<console>console))\n(?P<text>.*?)^```', re.M | re.S
)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def squeezed(text):
    return " ".join(text.split())


def patched(text, diff):
    old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", diff, re.M)) for sign in "-+")
    assert old in text
    return text.replace(old, new)


def words_of(command):
    if command.startswith(("faultlab ", "pytest ")):
        return [sys.executable, "-m", *shlex.split(command)]
    return ["sh", "-c", command]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["tutorial.md", "running.md"])
def test_examples(tmp_path, page):
    commands = 0
    shutil.copy(ROOT / "docs/examples/train.py", tmp_path)
    for block in BLOCK.finditer((ROOT / "docs" / page).read_text()):
        if block["file"]:
            path = tmp_path / block["file"]
            is_diff = block[0].startswith("```diff")
            path.write_text(patched(path.read_text(), block["text"]) if is_diff else block["text"])
            continue
        command, *expected = block["text"].splitlines()
        words = words_of(command.removeprefix("$ "))
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert [line for line in expected if squeezed(line) not in squeezed(done.stdout)] == [], done.stdout
        assert done.returncode == ("FAILED" in block["text"]), done.stdout + done.stderr
        commands += 1
    assert commands


@pytest.mark.parametrize("page", ["README.md", "docs/audit.md"])
def test_a_sample_finding_is_the_one_that_the_tutorial_prints(page):
    (sample,) = re.findall(r"^```text\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    printed = (ROOT / "docs/tutorial.md").read_text().splitlines()
    assert [line for line in sample.splitlines() if line not in printed] == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=os.path.basename
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_names_every_flag(pytestconfig):
    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for param in command.params for flag in param.opts}
    flags |= {
        "--" + name.replace("_", "-") for name in vars(pytestconfig.option) if name.startswith("fault_")
    }
    assert [flag for flag in flags if flag[0] == "-" and not re.search(rf"{flag}(?![\w-])", manual)] == []


def test_the_manual_names_every_kind_of_event():
    page = (ROOT / "docs/how-it-works.md").read_text()
    assert [kind for kind in events.KINDS.values() if f"`{kind}`" not in page] == []
