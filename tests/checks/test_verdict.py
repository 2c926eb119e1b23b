import pytest

from faultlab.checks import fired, judge, reproduces, unexpected
from faultlab.checks.verdict import REGISTERED
from faultlab.history.model import History
from faultlab.scenario import KnownBug
from faultlab.scenario.check_table import CHECKS
from faultlab.wording import describe_ranks
from tests.checks.judging import KILL, judged, killed, passes, scenario_for, under_torchrun, why_invalid
from tests.history.builder import Story


def test_every_check_that_a_scenario_can_name_is_registered():
    assert set(REGISTERED) == set(CHECKS)


def test_ranks_are_described_in_spans():
    story, _ = under_torchrun(8)
    story.rank(1, 8, attempt=2)
    processes = story.launch().processes
    assert describe_ranks(processes[:1] + processes[2:8]) == "ranks 0, 2-7"
    assert describe_ranks(processes[7:]) == "rank 7, rank 1 (attempt 2) and launcher 0"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"nth": 9}, "rank 1 reached all_reduce 2 times, but the fault needs arrival 9"),
        ({"when": "blocked"}, "to be seen blocked"),
        ({"at": "reduce"}, "never reached reduce; it reached all_reduce (2 times)"),
        ({"at": "call:os.replce"}, "did you mean os.replace?"),
        ({"at": "store.set", "key": "x"}, "with keys such as '/ready'"),
    ],
)
def test_a_fault_that_never_fired_says_what_was_reached(keys, said):
    story = Story()
    story.collective()
    story.collective()
    story.call(1, "store.set", keys=["/ready"])
    story.emit("unresolved", 1, point="call:os.replce", near=["os.replace"])
    assert said in why_invalid(judged(story, KILL | keys))


def test_what_a_fault_should_cause_is_not_asked_when_it_never_fired_but_a_crash_still_fails():
    expect = {"ranks": {"survivors": {"exit": 1, "output": "lost"}}, "values": {"x": {"min": 1}}}
    assert "never fired on rank 1" in why_invalid(judged(Story(), KILL, **expect))
    story = Story()
    story.exit(0, 3)
    assert judged(story, KILL, **expect).verdict == "fail"


def test_a_fault_must_fire_on_each_of_its_ranks():
    story, waits = killed(3)
    story.fail(*waits)
    assert "never fired on ranks 0, 2" in why_invalid(judged(story, KILL | {"rank": "all"}))
    assert fired(scenario_for(story, KILL, KILL), story.launch()) == [True, False]
    assert fired(scenario_for(story, KILL | {"rank": [0, 1]}), story.launch()) == [False]


@pytest.mark.parametrize("below_both", [False, True])
def test_a_fault_on_all_ranks_must_fire_below_each_command(below_both):
    story, _ = under_torchrun(2)
    other = story.rank(0, 1, launcher=1)
    delay = {"do": "delay", "rank": "all", "at": "barrier", "duration": 0}
    scenario = scenario_for(story, delay, command=["x", "y"])
    for process in story.world + [other] * below_both:
        story.fault(0, process, at="barrier")
    assert fired(scenario, story.launch()) == [below_both]


def test_a_fault_inside_a_launcher():
    story, launcher = under_torchrun()
    story.fault(0, launcher, at="store.set")
    story.exit(launcher, signal="SIGKILL")
    assert passes(judged(story, {"do": "kill", "launcher": 0, "at": "store.set"}, command="x"))


def test_a_command_needs_a_real_group():
    story = Story(0)
    story.launcher()
    assert "ever formed a process group" in why_invalid(judged(story, command="x"))
    assert "trained alone" in why_invalid(judged(under_torchrun(1)[0], command="x"))


@pytest.mark.parametrize(
    ("size", "peer_code", "verdict"), [(2, 1, "pass"), (2, 0, "invalid"), (1, 1, "invalid")]
)
def test_a_fault_may_keep_a_job_from_forming_its_group(size, peer_code, verdict):
    story = Story(0)
    peer, victim = (story.rank(rank, size, launcher=0) for rank in range(2))
    story.fault(0, victim, at="init")
    story.exit(victim, signal="SIGKILL")
    story.exit(peer, code=peer_code)
    assert judged(story, {"do": "kill", "rank": 1, "at": "init"}, command="x").verdict == verdict


def test_a_part_of_a_history_is_never_a_pass():
    story = Story()
    scenario = scenario_for(story, expect={"ranks": {"all": {"output": "done"}}})
    assert "interrupted" in why_invalid(judge(scenario, History([story.launch(finished=False)])))
    assert "0 of the scenario's 1 launches" in why_invalid(judge(scenario, History([])))
    assert "cut off" in why_invalid(judge(scenario_for(story), story.history(cut_off=True)))


def test_what_could_not_be_seen_is_invalid():
    story = Story()
    story.emit("blind", reason="rank 1 closed its channel")
    assert why_invalid(judged(story)) == "rank 1 closed its channel"


def test_each_launch_is_judged_with_its_own_keys():
    first, waits = killed()
    first.fail(*waits)
    second = Story(number=2)
    second.exit(0, 1)
    history = History([first.launch(), second.launch()])
    assert [f.launch for f in judge(scenario_for(first, KILL, then=[{"env": {}}]), history).findings] == [2]
    assert passes(judge(scenario_for(first, KILL, then=[{"expect": {"ignore": "outcome"}}]), history))


def test_known_bug():
    story = Story()
    story.crash(0, message="first line\nsecond line")
    findings = judged(story).findings
    assert reproduces(KnownBug(fails="outcome"), findings)
    assert reproduces(KnownBug(fails=["hang", "outcome"], match="second line"), findings)
    assert not reproduces(KnownBug(fails="outcome", match="third"), findings)
    assert not reproduces(KnownBug(fails="hang"), findings)
    assert unexpected(KnownBug(fails="outcome"), findings) == []
    assert unexpected(KnownBug(fails="hang"), findings) == list(findings)


def test_a_reason_keeps_its_code_when_the_launch_is_put_before_its_message():
    story = Story()
    story.collective()
    scenario = scenario_for(story, KILL, expect={"store_removed": True}, then=[{}])
    untested = judge(scenario, story.history()).untested
    assert [reason.code for reason in untested] == [
        "fault-not-fired",
        "nothing-to-check",
        "incomplete-history",
    ]
    assert untested[0].message.startswith("launch 1: the fault")


@pytest.mark.parametrize(
    ("at", "said"),
    [
        ("write:out/*.ckpt", "it wrote out/1.pt and log; rank 0 wrote out/0.ckpt"),
        ("read:x", "it read data/0, data/1, data/2, data/3, data/4, data/5, data/6, data/7 and 2 more"),
        ("rename:x", "it renamed old and new"),
        ("remove:x", "it removed nothing"),
        ("mkdir:x", "it made nothing; rank 0 made out"),
        ("barrier", "it reached init (1 time)"),
    ],
)
def test_a_glob_that_never_matched_lists_the_files_of_its_kind(at, said):
    story = Story()
    if at != "barrier":
        for op in ("mkdir:out", "write:log", "write:out/0.ckpt", "write:other"):
            story.call(0, op)
        for op in ("write:log", "write:out/1.pt", *(f"read:data/{number}" for number in range(10))):
            story.call(1, op)
        story.call(1, "rename:old", to="new")
    assert why_invalid(judged(story, KILL | {"at": at})).endswith(f"rank 1 never reached {at}; {said}")
