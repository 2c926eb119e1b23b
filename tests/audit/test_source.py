"""Which `except` or `if` the job's source offers as the line to change."""

import pytest

from faultlab.audit.source import compared_strings, saves_in, skipping_branch, swallowing_handlers
from faultlab.protocol.events import Site

HANDLERS = """\
def save():
    try:
        write()
    except KeyError:
        pass
    except OSError:
        log()
def main():
    try:
        train()
    except Exception:
        clean_up()
        raise
    barrier()
try:
    main()
except (KeyboardInterrupt, RuntimeError):
    pass
"""
BRANCHES = """\
def step():
    loss = model()
    if not loss.isfinite():
        return
    loss.backward()
    if is_small():
        optimizer.step()
    reduce()
    if a():
        return
    if b():
        return
    barrier()
"""


@pytest.fixture
def lines_of(tmp_path):
    def write(text):
        (path := tmp_path / "train.py").write_text(text)
        return lambda *lines: [Site(str(path), line) for line in lines]

    return write


def test_the_handler_must_enclose_the_call_fit_the_error_and_not_raise_again(lines_of):
    at = lines_of(HANDLERS)
    assert list(swallowing_handlers(at(3, 10, 16), (RuntimeError, OSError))) == at(6)
    assert list(swallowing_handlers(at(3, 10, 16), (RuntimeError,))) == at(17)
    assert list(swallowing_handlers(at(14), (RuntimeError,))) == []


def test_a_branch_is_blamed_only_if_no_other_can_have_skipped_the_call(lines_of):
    at = lines_of(BRANCHES)
    assert [skipping_branch(at(5), at(2)), skipping_branch(at(7), at(5))] == at(3, 6)
    assert skipping_branch(at(5), at(13)) == at(3)[0]  # The previous call was in the previous step.
    assert skipping_branch(at(13), at(8)) is None


def test_a_source_that_is_gone_or_does_not_parse_has_no_line(lines_of):
    for stack in (lines_of("def (")(1), [Site("/no/such/file.py", 1)]):
        assert (list(swallowing_handlers(stack, (RuntimeError,))), skipping_branch(stack, [])) == ([], None)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("import torch\ntorch.save(\n    state, path)", [range(2, 4)]),
        ("import torch as th\nth.save(state, path)", [range(2, 3)]),
        ("import torch.distributed.checkpoint as dcp\ndcp.async_save(state)", [range(2, 3)]),
        ("from torch import save as dump\ndump(state, path)", [range(2, 3)]),
        ("from numpy import save\nsave(path, losses)\nfigure.save(path)\n# torch.save(state, path)", []),
    ],
)
def test_saves_are_found_by_what_was_imported(tmp_path, text, lines):
    (tmp_path / "train.py").write_text(text)
    assert list(saves_in(str(tmp_path / "train.py"))) == lines


def test_the_strings_that_an_option_is_compared_with(tmp_path):
    (tmp_path / "train.py").write_text("a = args.resume == 'latest'\nb = cfg['mode'] in ('x', 'y', 3)")
    found = compared_strings([str(tmp_path / "train.py")])
    assert (found["resume"], found["mode"]) == (["latest"], ["x", "y"])
