import pytest

from tests.checks.judging import (
    DELAY,
    HANG,
    KILL,
    hung,
    judged,
    killed,
    only,
    passes,
    under_torchrun,
    why_invalid,
)
from tests.history.builder import CLOSED, RESET, TIMED_OUT, Story

COMMUNICATION = {"type": "RuntimeError", "message": CLOSED, "origin": "communication"}


def test_a_healthy_run_passes():
    story = Story(4)
    story.collective()
    assert passes(judged(story))


def test_without_faults_every_rank_exits_0():
    story = Story()
    story.exit(1, 3)
    finding = only(judged(story), "outcome")
    assert (finding.message, finding.ranks, finding.culprits) == ("rank 1 exited 3", (1,), (1,))


def test_64_ranks_with_one_error_make_one_finding_with_one_traceback():
    story = Story(64, init=False)
    for rank in story.world:
        story.crash(rank, "ImportError", f"no module on rank {rank}", line=2)
    finding = only(judged(story), "outcome")
    assert finding.message == "ranks 0-63 raised ImportError: no module on rank 0 at train.py:2"
    assert sum("Traceback" in line for line in finding.detail) == 1


def test_a_crash_comes_before_the_errors_that_it_caused_even_if_recorded_later():
    story = Story(3)
    story.fail(story.block(0, "all_reduce"), story.block(2, "all_reduce"))
    story.crash(1, "KeyError", "'lr'", line=9)
    cause, effect = judged(story).findings
    assert (cause.ranks, cause.consequence) == ((1,), False)
    assert (effect.ranks, effect.culprits, effect.consequence) == ((0, 2), (1,), True)
    assert effect.message.startswith(
        "rank 1 raised KeyError: 'lr' at train.py:9; ranks 0, 2 raised RuntimeError"
    )


@pytest.mark.parametrize(
    ("end", "fine"),
    [
        (lambda story: story.exit(0, 7), True),
        (lambda story: story.crash(0, message=CLOSED, origin="communication"), True),
        (lambda story: story.crash(0, "ValueError", cause=COMMUNICATION), True),
        (lambda story: story.crash(0, "NameError"), False),
        (lambda story: story.crash(0, "KeyboardInterrupt", signal="SIGINT"), False),
        (lambda story: story.exit(0, signal="SIGABRT"), False),
        (lambda story: story.exit(0, signal="SIGKILL"), False),
        (lambda story: story.crash(0, message=CLOSED, origin="communication", signal="SIGABRT"), False),
    ],
)
def test_how_a_survivor_may_end(end, fine):
    story, waits = killed()
    story.finish(*waits, error=CLOSED)
    end(story)
    assert judged(story, KILL).verdict == ("pass" if fine else "fail")


def test_an_injected_sigint_ends_as_keyboard_interrupt():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.crash(1, "KeyboardInterrupt", "", signal="SIGINT")
    assert passes(judged(story, KILL | {"do": "signal", "signal": "SIGINT"}))


@pytest.mark.parametrize(
    ("asked", "fine"),
    [
        ({"exit": 1}, True),
        ({"exit": "nonzero"}, True),
        ({"exit": [0, "SIGTERM"]}, False),
        ({"raises": "Exception"}, True),
        ({"raises": "builtins.RuntimeError"}, True),
        ({"raises": "other.RuntimeError"}, False),
        ({"raises": "ValueError"}, False),
        ({"match": "closed by"}, True),
        ({"match": "Timed out"}, False),
        ({"output": "^rank ${rank} stops$"}, True),
        ({"output": "resumed"}, False),
        ({"files": "ckpt"}, True),
        ({"files": "final"}, False),
        ({"within": 3}, True),
        ({"within": 1}, False),
    ],
)
def test_stated_expectations(asked, fine):
    story, waits = killed()
    story.sleep(2)
    story.fail(*waits)
    story.output(0, stderr="x\nrank 0 stops\n")
    story.emit("file", 0, glob="ckpt", found=True)
    story.emit("file", 0, glob="final", found=False)
    judgement = judged(story, KILL, ranks={"survivors": asked, "victims": {"exit": "SIGKILL"}})
    assert passes(judgement) if fine else only(judgement, "outcome").ranks == (0,)


def test_the_expected_exception_does_not_excuse_a_crash_after_it():
    story, waits = killed()
    story.finish(*waits, error=CLOSED)
    story.crash(0, message=CLOSED, origin="communication", signal="SIGABRT")
    assert "SIGABRT" in only(judged(story, KILL, ranks={0: {"raises": "RuntimeError"}}), "outcome").message


@pytest.mark.parametrize(
    ("left", "is_hinted"), [(None, False), ({}, False), ({"threads": ["pt_gloo_runloop"]}, True)]
)
def test_an_abort_in_shutdown_is_put_down_to_a_group_only_if_one_was_alive(left, is_hinted):
    story = Story()
    story.collective()
    if left is not None:
        story.leave(1, **left)
    story.exit(1, signal="SIGABRT")
    assert ("destroy_process_group" in (only(judged(story), "outcome").hint or "")) == is_hinted


def test_a_stopped_rank_has_no_exit_to_judge_but_its_within_counts():
    story, waits = hung()
    story.sleep(2)
    story.fail(*waits, error=TIMED_OUT)
    story.sleep(3)
    story.exit(1, signal="SIGKILL", ended_as="stopped")
    assert passes(judged(story, HANG, ranks={"all": {"exit": 1}}))
    assert "faultlab itself ended rank 1" in why_invalid(judged(story, HANG, ranks={1: {"exit": 0}}))
    assert only(judged(story, HANG, ranks={"all": {"within": 5}}), "outcome").ranks == (1,)


@pytest.mark.parametrize("early", [True, False])
def test_a_missed_within_comes_before_the_hang_whenever_that_is_declared(early):
    story, _ = hung()
    story.fault(1, 0)
    story.sleep(1)
    story.stuck(early=early)
    findings = judged(story, HANG, KILL | {"do": "signal", "rank": 0}, ranks={0: {"within": 3}}).findings
    assert [(one.check, one.consequence) for one in findings] == [("outcome", False), ("hang", True)]


def test_a_signal_handler_that_waits_for_a_collective_gets_a_hint():
    story, [wait] = hung()
    story.fault(1, 0)
    story.sleep(5)
    story.fail(wait, error=TIMED_OUT)
    story.exit(1, signal="SIGKILL", ended_as="stopped")
    finding = only(
        judged(story, HANG, KILL | {"do": "signal", "rank": 0}, ranks={0: {"within": 3}}), "outcome"
    )
    assert finding.message == "rank 0 left only 5.00 s after rank 0 got SIGTERM (allowed: 3 s)"
    assert "signal handler" in finding.hint


@pytest.mark.parametrize(
    ("ranks", "said"),
    [
        ({"victims": {"exit": 1}}, "there were no victims"),
        ({"all": {"within": 1}}, "there was no fault"),
        ({"all": {"files": "x"}}, "not looked for"),
    ],
)
def test_an_expectation_without_a_subject_is_invalid(ranks, said):
    assert said in why_invalid(judged(Story(), ranks=ranks))


def test_an_unknown_exit_is_invalid_unless_the_rank_was_seen_to_leave():
    story, _ = under_torchrun()
    story.leave(1)
    story.exit(1, None)
    assert passes(judged(story, command="x"))
    assert "could not be observed" in why_invalid(judged(story, command="x", ranks={"all": {"exit": 0}}))
    assert "rank 5 never appeared" in why_invalid(judged(story, command="x", ranks={5: {"exit": 0}}))
    story, _ = under_torchrun()
    story.exit(1, None)
    assert "could not be observed" in why_invalid(judged(story, command="x"))


@pytest.mark.parametrize(("sender", "verdict"), [(2, "pass"), (None, "pass"), (0, "fail")])
def test_a_launcher_may_end_a_rank(sender, verdict):
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    if sender is not None:
        story.emit("signal", sender, target=0, signal="SIGTERM")
    story.exit(0, signal="SIGTERM")
    story.exit(launcher, 1)
    assert judged(story, KILL, command="x").verdict == verdict


def test_with_restarts_the_last_attempt_is_judged():
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.exit(0, signal="SIGABRT")
    story.init([story.rank(rank, 2, attempt=2, launcher=0, parent=launcher) for rank in (0, 1)])
    assert passes(judged(story, KILL, command="x", ranks={"victims": {"exit": 0}, "survivors": {"exit": 0}}))


def test_without_harmful_faults_the_command_exits_0_too():
    story, launcher = under_torchrun()
    story.exit(launcher, 2)
    assert only(judged(story, command="x"), "outcome").message.startswith("launcher 0 exited 2")


def test_command_exit_replaces_that_default():
    story, launcher = under_torchrun()
    story.exit(launcher, 2)
    assert passes(judged(story, command="x", command_exit="nonzero"))
    finding = only(judged(story, command="x", command_exit=[0, 75]), "outcome")
    assert finding.message == "launcher 0 exited 2; expected exit 0 or 75"


def timed_out_on_a_delay(starved_s):
    story = Story()
    late = story.fault(0, 1, at="all_reduce")
    wait = story.block(0, "all_reduce")
    story.starve(starved_s)
    story.sleep(2 - starved_s)
    story.fail(wait, error=TIMED_OUT)
    story.sleep(1)
    story.fail(story.wait(story.go_on(0, late)))
    return story


def test_a_timeout_blames_the_late_rank_unless_the_machine_was_starved():
    findings = judged(timed_out_on_a_delay(0.5), DELAY).findings
    assert [(f.ranks, f.culprits, f.consequence) for f in findings] == [
        ((0,), (1,), False),
        ((1,), (1,), True),
    ]
    assert findings[0].message.startswith("rank 1 was delayed by 3 s before all_reduce #1")
    assert "too starved" in why_invalid(judged(timed_out_on_a_delay(1.5), DELAY, ranks={"all": {"exit": 0}}))


def test_the_signature_ignores_ports_ranks_and_closed_or_reset():
    def signature(ranks, error, line=31):
        story = Story(ranks)
        story.exit(ranks - 1)
        story.finish(*[story.block(rank, "all_reduce") for rank in range(ranks - 1)], error=error)
        for rank in range(ranks - 1):
            story.crash(rank, message=error, origin="communication", line=line)
        return only(judged(story), "outcome").signature

    assert signature(2, CLOSED) == signature(8, RESET) == "outcome|all_reduce|train.py:31|connection lost"
    assert len({signature(2, CLOSED), signature(2, TIMED_OUT), signature(2, CLOSED, line=40)}) == 3


def test_the_signature_ignores_data_in_braces():
    def signature(message):
        story = Story()
        story.crash(1, "TimeoutError", message, line=9)
        return only(judged(story), "outcome").signature

    assert signature("expired: Map { headers: {} }") == signature("expired: Map { headers: {date: Thu} }")
    assert signature("expired: Map { headers: {} }") != signature("refused: Map { headers: {} }")


@pytest.mark.parametrize("is_early", [True, False])
def test_a_fault_excuses_only_the_exits_that_come_after_it(is_early):
    story = Story()
    if is_early:
        story.exit(0, code=7)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    if not is_early:
        story.exit(0, code=7)
    assert [finding.ranks for finding in judged(story, KILL).findings] == [(0,)] * is_early


@pytest.mark.parametrize(
    ("raises", "signal", "verdict"),
    [(False, "SIGTERM", "pass"), (False, "SIGABRT", "fail"), (True, "SIGTERM", "fail")],
)
def test_a_launcher_may_end_a_rank_that_was_already_shutting_down(raises, signal, verdict):
    story, launcher = under_torchrun()
    if raises:
        story.emit("uncaught", 0, type="KeyError", message="'lr'", traceback="", bases=["builtins.KeyError"])
    story.leave(0)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.exit(0, signal=signal)
    story.exit(launcher, 1)
    assert judged(story, KILL, command="x").verdict == verdict


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("who", ["a command", "a rank"])
def test_a_cut_after_some_bytes_excuses_nothing_before_its_point(is_early, who):
    story, _ = under_torchrun()
    quitter = story.launcher(1) if who == "a command" else 0
    if is_early:
        story.exit(quitter, 2)
    call = story.call(1, "all_reduce")
    if not is_early:
        story.exit(quitter, 2)
    story.fault(0, 1, call=call)
    cut = {"do": "partition", "rank": 1, "at": "all_reduce", "bytes": 1000}
    assert judged(story, cut, command=["x", "y"]).verdict == ("fail" if is_early else "pass")


def restarted(story, launcher, attempt=2):
    ranks = [story.rank(rank, 2, attempt=attempt, launcher=0, parent=launcher) for rank in (0, 1)]
    story.init(ranks)
    return ranks


@pytest.mark.parametrize(("kind", "verdict"), [("NameError", "fail"), ("RuntimeError", "pass")])
def test_a_restart_hides_no_programming_error(kind, verdict):
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.crash(0, kind)
    restarted(story, launcher)
    assert judged(story, KILL, command="x", ranks={"all": {"exit": 0}}).verdict == verdict


@pytest.mark.parametrize(
    "end", [lambda s: s.crash(1), lambda s: s.exit(1, 3), lambda s: s.exit(1, signal="SIGSEGV")]
)
def test_a_restart_hides_no_crash_without_a_fault(end):
    story, launcher = under_torchrun()
    end(story)
    story.emit("signal", launcher, target=0, signal="SIGTERM")
    story.exit(0, signal="SIGTERM")
    restarted(story, launcher)
    finding = only(judged(story, command="x"), "outcome")
    assert (finding.culprits, finding.message.endswith("and was restarted")) == ((1,), True)


def test_a_launcher_may_restart_a_sound_job():
    story, launcher = under_torchrun()
    wait = story.block(1, "all_reduce")
    story.emit("signal", launcher, target=0, signal="SIGTERM")
    story.exit(0, signal="SIGTERM")
    story.fail(wait)
    restarted(story, launcher)
    assert passes(judged(story, command="x"))


@pytest.mark.parametrize(("origin", "verdict"), [(None, "fail"), ("communication", "pass")])
def test_a_fault_does_not_explain_an_own_error_of_a_later_attempt(origin, verdict):
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.exit(0, signal="SIGTERM")
    for rank in restarted(story, launcher):
        story.crash(rank, origin=origin)
    restarted(story, launcher, 3)
    assert judged(story, KILL, command="x").verdict == verdict


@pytest.mark.parametrize(("death", "verdict"), [("SIGUSR1", "pass"), ("SIGUSR2", "fail")])
@pytest.mark.parametrize("is_seen", [True, False])
def test_a_launcher_may_forward_a_signal(death, verdict, is_seen):
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce", targets=[launcher])
    for rank in story.world:
        if is_seen:
            story.emit("signal", launcher, target=rank, signal="SIGUSR1")
        story.exit(rank, signal=death)
    fault = KILL | {"do": "signal", "signal": "SIGUSR1", "target": "launcher"}
    assert judged(story, fault, command="x").verdict == verdict
