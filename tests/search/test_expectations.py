from faultlab.scenario import Expect, Fault, Scenario
from faultlab.search.expectations import Expectations
from faultlab.search.experiments import Experiment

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


def with_faults(expectations, *faults):
    return Experiment.of(*faults, expect=expectations.under(faults)).applied_to(expectations.scenario)


def expected(scenario, *faults, harmless=False):
    return with_faults(Expectations(scenario, harmless=harmless), *faults).expect


def test_expectations_go_with_the_scenarios_own_faults_and_that_is_said():
    then = [{"faults": [KILL], "expect": {"ranks": {"all": {"output": "resumed"}}}}]
    scenario = Scenario(run="a.py", faults=[DELAY], expect=EXPECT, then=then, known_bug={"fails": ["hang"]})
    expectations = Expectations(scenario, harmless=False)
    first, second = with_faults(expectations, KILL).launches()
    assert (first.faults, first.expect, first.known_bug) == ((KILL,), Expect(agree=["loss"]), None)
    assert (second.faults, second.expect) == ((), Expect())
    assert "expect.ranks, expect.unblocked_within" in expectations.notes()[0]


def test_delays_alone_are_added_to_the_scenario_and_extend_its_deadlines():
    variant = with_faults(
        Expectations(Scenario(run="a.py", faults=[KILL], expect=EXPECT), harmless=True), DELAY
    )
    assert variant.faults == (KILL, DELAY)
    assert (variant.expect.unblocked_within, variant.expect.ranks["survivors"].within) == (1.25, 2.25)
    assert variant.expect.ranks["all"].output == "done"


def test_without_own_faults_each_expectation_holds_where_it_can():
    scenario = Scenario(run="a.py", expect=EXPECT)
    fault_free, harmed = expected(scenario), expected(scenario, KILL)
    assert (list(fault_free.ranks), fault_free.unblocked_within) == (["all"], None)
    assert (list(harmed.ranks), harmed.unblocked_within) == (["survivors", "victims"], 1)
    assert expected(scenario, DELAY, harmless=True).unblocked_within == 1.25
    assert list(expected(scenario, Fault(do="timeout", rank=0, at="barrier")).ranks) == ["survivors"]


def test_a_launcher_is_held_to_all():
    assert expected(Scenario(command="torchrun a.py", expect=EXPECT), KILL).ranks["all"].output == "done"


def test_a_hung_victim_is_asked_for_an_ending_only_if_it_is_given_time():
    hang = Fault(do="hang", rank=1, at="barrier")
    assert "victims" not in expected(Scenario(run="a.py", expect=EXPECT), hang).ranks
    watched = Scenario(run="a.py", expect={"ranks": {"victims": {"exit": 1, "within": 2}}})
    assert expected(watched, hang).ranks["victims"].exit == (1,)
