from faultlab.scenario import Expect, Fault, Scenario
from faultlab.search.space.limits import Limits
from faultlab.search.space.variants import Candidate, Variants

KILL = Fault(do="kill", rank=1, at="barrier")
DELAY = Fault(do="delay", rank=0, at="barrier", duration=0.25)
EXPECT = {
    "unblocked_within": 1,
    "agree": ["loss"],
    "ranks": {
        "all": {"output": "done"},
        "survivors": {"exit": 0, "within": 2},
        "victims": {"exit": "SIGKILL"},
    },
}


def expected(scenario, *faults, benign=False):
    return Variants(scenario, benign=benign).of(Candidate(faults)).expect


def test_expectations_go_with_the_scenarios_own_faults_and_that_is_said():
    then = [{"faults": [KILL], "expect": {"ranks": {"all": {"output": "resumed"}}}}]
    scenario = Scenario(run="a.py", faults=[DELAY], expect=EXPECT, then=then, known_bug={"fails": ["hang"]})
    variants = Variants(scenario, benign=False)
    first, second = variants.of(Candidate((KILL,), Limits(2.0, 9.0))).launches()
    assert (first.faults, first.expect, first.known_bug) == ((KILL,), Expect(agree=["loss"]), None)
    assert (second.faults, second.expect, second.comm_timeout) == ((), Expect(), 2)
    assert "expect.ranks, expect.unblocked_within" in variants.notes()[0]


def test_delays_alone_are_added_to_the_scenario_and_extend_its_deadlines():
    variant = Variants(Scenario(run="a.py", faults=[KILL], expect=EXPECT), benign=True).of(
        Candidate((DELAY,))
    )
    assert variant.faults == (KILL, DELAY)
    assert (variant.expect.unblocked_within, variant.expect.ranks["survivors"].within) == (1.25, 2.25)
    assert variant.expect.ranks["all"].output == "done"


def test_without_own_faults_each_expectation_holds_where_it_can():
    scenario = Scenario(run="a.py", expect=EXPECT)
    fault_free, harmed = expected(scenario), expected(scenario, KILL)
    assert (list(fault_free.ranks), fault_free.unblocked_within) == (["all"], None)
    assert (list(harmed.ranks), harmed.unblocked_within) == (["survivors", "victims"], 1)
    assert expected(scenario, DELAY, benign=True).unblocked_within == 1.25
    assert list(expected(scenario, Fault(do="timeout", rank=0, at="barrier")).ranks) == ["survivors"]


def test_a_launcher_is_held_to_all():
    assert expected(Scenario(command="torchrun a.py", expect=EXPECT), KILL).ranks["all"].output == "done"


def test_a_hung_victim_is_asked_for_an_ending_only_if_it_is_given_time():
    hang = Fault(do="hang", rank=1, at="barrier")
    assert "victims" not in expected(Scenario(run="a.py", expect=EXPECT), hang).ranks
    watched = Scenario(run="a.py", expect={"ranks": {"victims": {"exit": 1, "within": 2}}})
    assert expected(watched, hang).ranks["victims"].exit == (1,)
