"""A hook that fails gives the verdict `error`, and a wrong call through a hook stays the program's."""

import os
import re
import textwrap

import pytest

from faultlab.observe import hook_errors, sites, tap
from tests.support import script

IN_A_HOOK = sites.PACKAGE + "c10d/taps/made_up.py"
IN_A_LIBRARY = "/lib/site-packages/made_up.py"


def defined(source, file):
    namespace = {}
    exec(compile(source, file, "exec"), namespace)
    return namespace["f"]


class Observer:
    def __init__(self):
        self.broken = []

    def ask(self, request, error):
        self.broken.append(error.splitlines()[-1])


def outcome(monkeypatch, original, around, *args, **kwargs):
    """Return what the program gets from a tapped function, and what the harness is told."""
    tapped = tap.wrapped(original, defined(around, IN_A_HOOK))
    with monkeypatch.context() as patch, pytest.raises(Exception) as raised:  # noqa: PT011, PT012
        patch.setattr(tap, "observer", observer := Observer())
        tapped(*args, **kwargs)
    return raised.value, observer.broken


halve = defined("def f(number, rounded=False): return number / 2", IN_A_LIBRARY)
PASSES_ON = "def f(observer, original, *args, **kwargs): return original(*args, **kwargs)"
OUTDATED = "def f(observer, original, number): return original(number)"


@pytest.mark.parametrize(
    ("around", "kind"),
    [
        (OUTDATED, TypeError),
        ("def f(observer, original, *args, **kwargs): original(*args, removed=1)", TypeError),
        ("def f(observer, original, *args, **kwargs): len(None)", TypeError),
        ("def f(observer, original, *args, **kwargs): original(*args).moved", AttributeError),
        ("def f(observer, original, *args, **kwargs): args[5]", IndexError),
        ("def f(observer, original, *args, **kwargs): open('/nowhere/at/all')", FileNotFoundError),
        ("def f(observer, original, *args, **kwargs): __import__('json').loads('{')", ValueError),
        ("def f(observer, original, *args, **kwargs): assert not args", AssertionError),
    ],
)
def test_any_error_of_the_hook_is_reported(monkeypatch, around, kind):
    error, broken = outcome(monkeypatch, halve, around, 4, rounded=True)
    assert isinstance(error, kind)
    assert len(broken) == 1


@pytest.mark.parametrize(
    ("original", "around", "args"),
    [
        (halve, PASSES_ON, ("four",)),
        (halve, PASSES_ON, ()),
        (halve, OUTDATED, (1, 2, 3)),
        (halve, "def f(observer, original, number): return original(number.real)", ("four",)),
        (os.stat, PASSES_ON, ("/nowhere/at/all",)),
        (os.close, "def f(observer, original, fd): return original(abs(fd))", ("three",)),
        ({}.__getitem__, PASSES_ON, ("key",)),
        (int, "def f(observer, original, text): return int(text)", ("four",)),
    ],
)
def test_a_wrong_call_gets_the_real_functions_error(monkeypatch, original, around, args):
    with pytest.raises(Exception) as expected:  # noqa: PT011
        original(*args)
    error, broken = outcome(monkeypatch, original, around, *args)
    assert (repr(error), broken) == (repr(expected.value), [])


def test_a_call_that_fails_is_made_only_once(monkeypatch):
    items = iter([1, "two", 3])
    error, broken = outcome(monkeypatch, sum, PASSES_ON, items)
    assert (type(error), broken, list(items)) == (TypeError, [], [3])


def test_a_second_call_that_fails_does_not_excuse_the_hook(monkeypatch, tmp_path):
    around = "def f(observer, original, path): original(path).moved"
    assert outcome(monkeypatch, os.mkdir, around, tmp_path / "new")[1]


def test_what_a_hook_raises_on_purpose_or_the_programs_code_raises_in_it_is_not_reported(monkeypatch):
    class Path:
        def __fspath__(self):
            return {}["path"]

    assert not outcome(monkeypatch, halve, "def f(*args): raise RuntimeError('as NCCL would')", 4)[1]
    assert not outcome(monkeypatch, id, "def f(_, original, path): __import__('os').fspath(path)", Path())[1]


def test_a_signal_handlers_error_is_not_reported():
    with pytest.raises(ZeroDivisionError) as raised:
        defined("def f(): 1 / 0", IN_A_HOOK)()
    assert hook_errors.is_hook_failure(raised.value)
    hook_errors.note_from_handler(raised.value)
    assert not hook_errors.is_hook_failure(raised.value)


# Each of these takes away or changes something that a hook relies on, as a new release of torch might.
BREAKAGES = {
    "a tap, and the program catches the error": """
        from faultlab.c10d.taps import operators
        operators._layout = lambda: None
        try:
            dist.all_reduce(torch.ones(1))
        except Exception:
            pass
        """,
    "the simulation": """
        from faultlab.simulated_gpus import devices
        devices.note_placed = lambda: None
        torch.ones(1, device="cuda")
        """,
    "a hook that has no guard": """
        from faultlab.simulated_gpus import devices
        stream = torch.cuda.Stream()
        del devices.device_of
        stream.device
        """,
    "installing a hook": """
        from faultlab.simulated_gpus import training
        training._FSDP += ".moved"
        import torch.distributed.fsdp
        """,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "install" in name else name for name in BREAKAGES]
)
def test_a_run_in_which_a_hook_fails_is_an_error(lab, tmp_path, name):
    body = "dist.init_process_group('nccl')\n" + textwrap.dedent(BREAKAGES[name])
    run = lab.run(run=script(tmp_path, body), ranks=1, gpus="simulated", check=False)
    assert (run.verdict, run.findings) == ("error", ())
    assert "faultlab broke in rank 0" in run.reasons[0]


@pytest.mark.slow
def test_a_hook_that_fails_to_install_before_the_process_is_observed_is_an_error(lab, tmp_path):
    body = """
    from faultlab.observe import tap
    tap.patch = lambda: None
    import torch.distributed as dist
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(body))
    run = lab.run(command=f"python {tmp_path}/program.py", start_method="cold", check=False)
    assert (run.verdict, run.findings) == ("error", ())


def test_a_wrong_call_fails_the_run_at_the_programs_line(lab, tmp_path):
    run = lab.run(run=script(tmp_path, "os.kill(os.getppid())"), ranks=1, check=False)
    assert (run.verdict, run.ranks[0].error.type) == ("fail", "TypeError")
    assert re.search(r"TypeError: kill\b.* 2 arguments.* at program.py:6", run.findings[0].message)
