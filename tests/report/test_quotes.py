"""A report quotes the user's statement, and never a wrong line or a secret."""

import os
import time
from dataclasses import replace

import pytest

from faultlab.findings import Place
from faultlab.history.model import History
from faultlab.history.origins import ORIGINS_FILE, Origins
from faultlab.protocol.events import Site
from faultlab.protocol.nodes import DISKS_FOLDER
from faultlab.report.quotes import Sources
from faultlab.report.terminal.run_report import describe
from tests.report.runs import scenario

COPY = "/runs/0001/work"
PROGRAM = """\
import torch

if all(
    [1],
):
    # Save it.
    torch.save(
        state,

        "state.pt",
    )
"""


@pytest.fixture
def quote(tmp_path, monkeypatch):
    """Writes a file of a job that ran in a copy of `tmp_path`, and quotes one of its lines."""
    monkeypatch.chdir(tmp_path)

    def quote(content, line, name="train.py", *, seen_as=None, plan=None, **origins):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        replace(Origins.of(str(tmp_path), time.time_ns(), {COPY: str(tmp_path)}), **origins).store(tmp_path)
        site = Site(seen_as or f"{COPY}/{name}", line)
        return Sources(plan or scenario(), History([]), tmp_path).quote(Place("", site))

    return quote


@pytest.mark.parametrize(("line", "first", "last"), [(1, 1, 1), (3, 3, 5), (7, 7, 11), (10, 7, 11)])
def test_a_statement_is_whole_but_has_no_body(quote, line, first, last):
    assert quote(PROGRAM, line).lines == tuple(enumerate(PROGRAM.split("\n"), 1))[first - 1 : last]


@pytest.mark.parametrize("line", [1, 20, 42])
def test_a_long_statement_is_cut_around_its_line(quote, line):
    lines = dict(quote("f(\n" + "    1,\n" * 40 + ")\n", line).lines)
    assert (len(lines), line in lines) == (8, True)


@pytest.mark.parametrize("copy", [COPY, f"{COPY}/{DISKS_FOLDER}/1"])
def test_a_file_in_a_copy_is_named_as_the_user_knows_it(quote, tmp_path, copy):
    quote("other()", 1)
    found = quote("step()", 1, "src/train.py", seen_as=f"{copy}/src/train.py")
    assert (found.location, found.lines) == ("src/train.py:1", ((1, "step()"),))
    assert found.path == str(tmp_path / "src/train.py")


def test_a_line_of_a_library_names_it_and_is_not_the_users(quote):
    found = quote("save()", 1, "site-packages/trl/cli.py")
    assert (found.location, found.lines, found.path) == ("cli.py:1 (in trl)", ((1, "save()"),), None)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"# coding: latin-1\r\nx = '\xe9'\r\n", "x = 'é'"),
        (b"# \xff\nx = '\xff'\n", "x = '\ufffd'"),
        (b"\xef\xbb\xbf# \x0c\x1c\xe2\x80\xa8\nx = (\n", "x = ("),
        (b"# coding: none\nx = 1\n", "x = 1"),
        (b"echo don't\ntorchrun train.py\n", "torchrun train.py"),
    ],
)
def test_odd_files_give_the_right_line(quote, content, text):
    assert quote(content, 2).lines == ((2, text),)


@pytest.mark.parametrize(
    ("content", "line", "keys"),
    [
        (None, 1, {}),
        ("x = 1\n", 2, {}),
        ("x = 1\n", 0, {}),
        ("\0x = 1\n", 1, {}),
        pytest.param("x = 1\n" * 200_000, 1, {}, id="huge"),
        pytest.param("x = 1\n", 1, {"read_ns": time.time_ns() - 10**9}, id="changed"),
        pytest.param("x = 1\n", 1, {"identity": "elsewhere:1"}, id="another machine"),
        pytest.param("x = 1\n", 1, {"seen_as": "train.py"}, id="relative"),
    ],
)
def test_a_file_that_may_be_wrong_is_only_named(quote, content, line, keys):
    found = quote(content, line, **keys)
    assert (found.location, found.lines, found.path) == (f"train.py:{line}", (), None)


@pytest.mark.parametrize("stored", ["", "[]", '{"copies": 1}', '{"copies": {}}'])
def test_a_damaged_record_vouches_for_nothing(tmp_path, stored):
    (tmp_path / ORIGINS_FILE).write_text(stored)
    assert Origins.read(tmp_path) == Origins()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("train.py", "login('given-on-the-command-line')"),
        ("train.py", "login('set-in-the-environment')"),
        ("train.py", "login(token='hunter2')"),
        ("train.py", "os.environ['HF_TOKEN'] = 'hunter2'"),
        ("train.py", "parser.add_argument('--hf-token', type=str, default='hunter2')"),
        ("train.py", "connect('https://me:hunter2@example.org')"),
        ("job.sh", "HF_TOKEN=hunter2 torchrun train.py"),
    ],
)
def test_secrets_are_masked(quote, monkeypatch, name, line):
    monkeypatch.setenv("WANDB_API_KEY", "set-in-the-environment")
    plan = scenario().replace(run="-m train --password given-on-the-command-line")
    ((_, text),) = quote(line, 1, name, plan=plan).lines
    assert "MASKED_" in text
    assert not any(secret in text for secret in ("hunter2", "-the-"))


def test_code_that_only_names_a_secret_stays(quote):
    line = "login(token=args.hub_token, url=f'https://me:{password}@example.org', pad_token='x')"
    assert quote(line, 1).lines == ((1, line),)


def test_a_module_that_changes_its_folder_is_quoted_until_it_is_edited(lab, tmp_path, monkeypatch):
    (package := tmp_path / "project" / "pkg").mkdir(parents=True)
    (main := package / "main.py").write_text("import os\nos.chdir('pkg')\nprint(missing)\n")
    monkeypatch.chdir(tmp_path)
    run = lab.run("-m pkg.main", ranks=1, cwd=package.parent, copy_cwd=True, check=False)
    judged = run.scenario, run.history, run.judgement, run.dir
    assert "  --> project/pkg/main.py:3\n   |\n 3 | print(missing)\n" in describe(*judged).plain
    before = main.stat()
    main.write_text("\n\nprint('edited')\n")
    os.utime(main, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "  --> main.py:3: the NameError was raised here\n   = " in describe(*judged).plain
