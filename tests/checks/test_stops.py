"""How a job is judged that `stop_after` has stopped."""

import pytest

from faultlab.checks import judge
from faultlab.checks.verdict import END_NOT_TESTED
from faultlab.history.model import History
from faultlab.scenario import Scenario
from faultlab.training.model import Training
from faultlab.training.reference import reference_of
from faultlab.training.stops import save_turns
from tests.checks.training import KILL, TrainingStory

STOP = 7


class StoppedStory(TrainingStory):
    def train(self, first=1, last=STOP, *, saves=(2, 4, 6), counted_from=None):
        for step in range(first, last + 1):
            self.enter({"step": step if counted_from is None else counted_from + step - first})
            self.step(step)
            if step in saves:
                self.save(step)
        return self

    def stopped(self):
        self.emit("stopped")
        for p in self.world:
            self.exit(p, signal="SIGKILL", ended_as="stop_after")
        return self


def judged(*stories, fault_free=(), faults=(), of_at_least=None, **expect):
    fault_free = fault_free or [StoppedStory().train().stopped() for _ in range(2)]
    history = History([story.launch() for story in stories], [story.history() for story in fault_free])
    stop = {"steps": STOP, "of_at_least": of_at_least}
    return judge(Scenario(run="train.py", faults=list(faults), expect=expect, stop_after=stop), history)


def completed(story, **keys):
    return judged(story, complete_on_success=True, **keys)


def resumed(relaunch):
    return judged(StoppedStory().train(last=3).killed(), relaunch, faults=[KILL], resumes=True)


def test_a_stop_is_no_failure_and_the_report_says_that_the_end_was_not_tested():
    judgement = completed(StoppedStory().train().stopped())
    assert (judgement.verdict, judgement.notes) == ("pass", (END_NOT_TESTED,))


def test_a_rank_that_had_failed_before_the_stop_is_still_a_failure():
    story = StoppedStory().train()
    story.crash(1)
    story.emit("stopped")
    story.exit(0, signal="SIGKILL", ended_as="stop_after")
    assert [finding.code for finding in judged(story).findings] == ["uncaught-exception"]


@pytest.mark.parametrize(("last", "of_at_least"), [(5, None), (STOP, None), (20, 50)])
def test_status_0_is_a_false_success_where_a_fault_free_run_goes_on(last, of_at_least):
    (finding,) = completed(StoppedStory().train(last=last), of_at_least=of_at_least).findings
    assert (finding.code, f"did {last} steps" in finding.message) == ("false-success", True)


def test_status_0_beyond_what_is_known_of_the_job_is_not_judged():
    judgement = completed(StoppedStory().train(last=20), of_at_least=15)
    assert (judgement.verdict, [each.code for each in judgement.untested]) == (
        "invalid",
        ["ended-after-stop"],
    )


def test_a_relaunch_that_goes_on_from_its_save_passes():
    assert resumed(StoppedStory(2).load(2).train(3).stopped()).verdict == "pass"


def test_a_relaunch_that_saves_no_more_fails():
    assert resumed(StoppedStory(2).load(2).train(3, saves=()).stopped()).verdict == "fail"


def test_a_relaunch_that_has_lost_count_shows_it_by_when_it_saves():
    (finding,) = resumed(StoppedStory(2).load(2).train(3, saves=(3, 5, 7), counted_from=2).stopped()).findings
    assert finding.signature == "resume|||state-not-restored: step count"


def test_a_counter_of_this_launch_alone_may_begin_anew():
    assert resumed(StoppedStory(2).load(2).train(3, counted_from=1).stopped()).verdict == "pass"


def by_the_clock():
    return [StoppedStory().train(saves=saves).stopped() for saves in ((2, 4, 6), (3, 5))]


def test_a_job_that_saves_by_the_clock_is_repeatable_and_only_its_weights_are_compared():
    assert reference_of(History([], [story.history() for story in by_the_clock()])).is_repeatable
    judgement = completed(StoppedStory().train(saves=(2, 4)).stopped(), fault_free=by_the_clock())
    assert judgement.verdict == "pass"
    assert any("the checkpoints were not compared" in note for note in judgement.notes)
    other = StoppedStory(seed="other").train(saves=(2, 4)).stopped()
    assert completed(other, fault_free=by_the_clock()).verdict == "fail"


def test_only_saves_that_hold_the_weights_count_towards_the_stop():
    story = StoppedStory().train(last=2)
    story.step(3)
    story.write("samples.pt", images="noise")
    training = Training([story.train(4).stopped().launch()])
    assert (save_turns(training), save_turns(training, any_kind=True)) == ([2, 4, 6], [2, 3, 4, 6])
