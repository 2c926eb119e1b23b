"""What is alive when a rank ends, on native evidence."""

import sys

import pytest

from tests.support import checks_of, fault, launch_of, script

INIT = "dist.init_process_group('gloo')\ndist.barrier()\n"


def ended(lab, tmp_path, body, **keys):
    expect = {"ignore": ["outcome"]} | keys.pop("expect", {})
    return lab.run(script(tmp_path, INIT + body), ranks=1, expect=expect, check=False, **keys)


@pytest.mark.parametrize(
    "way",
    [
        "os._exit(0)",
        "os.abort()",
        "os.kill(os.getpid(), signal.SIGKILL)",
        "signal.pthread_kill(threading.get_ident(), 9)",
    ],
)
def test_a_forced_exit_is_caught_unless_the_group_is_gone(lab, tmp_path, way):
    run = ended(lab, tmp_path, way)
    assert (checks_of(run), run.findings[0].culprits) == ({"cleanup"}, (0,))
    assert "pt_gloo_runloop" in run.findings[0].message  # It has run the barrier, so it has its name.
    assert ended(lab, tmp_path, "dist.destroy_process_group()\n" + way).verdict == "pass"


@pytest.mark.parametrize(
    ("holding", "store", "told"),
    [
        ("kept = dist.group.WORLD", "tcp", "kept"),
        ("work = dist.barrier(async_op=True); work.wait()", "tcp", "Work"),
        ("store = dist.distributed_c10d._get_default_store()", "tcp", "TCPStore"),
        ("store = dist.distributed_c10d._get_default_store()", "file", "FileStore"),
    ],
)
def test_destroy_is_not_enough_while_something_holds_on(lab, tmp_path, holding, store, told):
    run = ended(lab, tmp_path, f"{holding}\ndist.destroy_process_group()\nos._exit(0)", store=store)
    finding = next(finding for finding in run.findings if finding.check == "cleanup")
    assert told in " ".join([finding.message, *finding.detail])


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_forced_exit_of_the_recovery_library_is_clean_whatever_holds_on(lab, tmp_path, store):
    body = "kept = dist.group.WORLD, dist.distributed_c10d._get_default_store()\n"
    run = ended(lab, tmp_path, body + "from faultlab import recovery\nrecovery.forced_exit(9)", store=store)
    assert (run.verdict, run.ranks[0].exit) == ("pass", 9)


def test_an_ordinary_exit_is_judged_only_when_asked_and_after_atexit(lab, tmp_path):
    always = {"cleanup": "always"}
    assert ended(lab, tmp_path, "").verdict == "pass"
    assert checks_of(ended(lab, tmp_path, "", expect=always)) == {"cleanup"}
    late = "import atexit\natexit.register(dist.destroy_process_group)"
    assert ended(lab, tmp_path, late, expect=always).verdict == "pass"


def test_a_forked_childs_exit_is_not_the_ranks(lab, tmp_path):
    run = ended(lab, tmp_path, "os.waitpid(os.fork() or os._exit(0), 0)\ndist.destroy_process_group()")
    assert (run.verdict, launch_of(run).ranks[0].leaving.how) == ("pass", "ordinary")


@pytest.mark.parametrize(
    ("handler", "verdict"),
    [
        ("raise", "pass"),
        ("assert False, str(error)", "fail"),
        ("dist.all_gather([torch.ones(3)], torch.ones(1), solo)", "fail"),
    ],
)
def test_an_excepthook_that_forces_the_exit_hides_no_bug_in_a_handler(lab, tmp_path, handler, verdict):
    body = f"""
import faultlab.recovery
sys.excepthook = lambda *_: faultlab.recovery.forced_exit(1)
solo = dist.new_group([0])
try:
    dist.barrier()
except RuntimeError as error:
    {handler}
"""
    run = lab.run(script(tmp_path, INIT + body), faults=[fault("kill", at="barrier", nth=2)], check=False)
    assert (run.verdict, launch_of(run).ranks[0].error is None) == (verdict, False)


def test_an_error_is_excused_only_as_the_explicit_cause(lab, tmp_path):
    handler = "try: dist.barrier()\nexcept RuntimeError as error: raise RuntimeError(f'lost: {error}')"
    kill = [fault("raise", at="barrier", nth=2, rank="all")]
    assert checks_of(lab.run(script(tmp_path, INIT + handler), faults=kill, check=False)) == {"outcome"}
    assert lab.run(script(tmp_path, INIT + handler + " from error"), faults=kill).verdict == "pass"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no ExceptionGroup")
@pytest.mark.parametrize(("others", "verdict"), [("", "pass"), ("KeyError()", "fail")])
def test_an_exception_group_is_excused_if_all_its_members_are(lab, tmp_path, others, verdict):
    handler = f"try: dist.barrier()\nexcept RuntimeError as e: raise ExceptionGroup('', [e, {others}])"
    faults = [fault("raise", at="barrier", nth=2, rank="all")]
    assert lab.run(script(tmp_path, INIT + handler), faults=faults, check=False).verdict == verdict


@pytest.mark.parametrize("start_method", ["warm", "cold"])
def test_an_exception_that_was_shown_and_survived_is_not_uncaught(lab, tmp_path, start_method):
    program = "import code, sys\ncode.InteractiveInterpreter().runsource('1 / 0')\nassert sys.last_value"
    (tmp_path / "shows.py").write_text(program)
    assert lab.run(tmp_path / "shows.py", ranks=1, start_method=start_method).ranks[0].error is None


@pytest.mark.parametrize(
    ("before", "name", "checks"),
    [
        ("faulthandler.register(signal.SIGUSR1)", "SIGUSR1", set()),
        ("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])", "SIGUSR1", set()),
        ("faulthandler.enable()", "SIGABRT", {"cleanup"}),
    ],
)
def test_a_signal_to_oneself_is_an_exit_only_if_it_is_fatal(lab, tmp_path, before, name, checks):
    body = f"import faulthandler\n{before}\nsignal.raise_signal(signal.{name})\ndist.destroy_process_group()"
    assert checks_of(ended(lab, tmp_path, body)) == checks


@pytest.mark.parametrize(("before", "checks"), [("", {"cleanup"}), ("dist.destroy_process_group()", set())])
def test_an_exit_from_native_code_is_caught_unless_the_group_was_destroyed(lab, tmp_path, before, checks):
    body = (
        f"{before}\nimport faulthandler\nfaulthandler.dump_traceback_later(0.01, exit=True)\nsignal.pause()"
    )
    assert checks_of(ended(lab, tmp_path, body)) == checks
