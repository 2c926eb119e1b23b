from tests.checks.judging import only, passes
from tests.checks.training import TrainingStory, judged


def completion_of(story, **keys):
    return judged(story, faults=(), complete_on_success=True, **keys)


def without_last_save():
    story = TrainingStory().train(last=3)
    story.step(4)
    return story


def test_a_whole_job_passes_and_so_does_a_loud_failure():
    assert passes(completion_of(TrainingStory().train()))
    assert passes(judged(TrainingStory().train(last=2).killed(), complete_on_success=True))


def test_success_with_steps_undone_fails():
    assert (
        "did 3 steps, and not 4" in only(completion_of(TrainingStory().train(last=3)), "completion").message
    )


def test_success_without_the_last_save_fails():
    message = only(completion_of(without_last_save()), "completion").message
    assert "ckpt-4/model.pt was not written at the last save; the newest is ckpt-2/model.pt" in message


def test_a_later_result_does_not_hide_the_model():
    fault_free, story = [TrainingStory().train(), TrainingStory().train()], without_last_save()
    for each in (*fault_free, story):
        each.step(5)
        each.write("predictions.npy", values="p")
    assert "ckpt-4/model.pt" in only(completion_of(story, fault_free=fault_free), "completion").message


def test_it_makes_no_difference_when_a_background_thread_saves():
    def saving_in_background(first_save_after, saves=(2, 4)):
        story = TrainingStory()
        for step in range(1, 5):
            story.step(step)
            for saved in saves:
                if step == (first_save_after if saved == 2 else 4):
                    story.save(saved, thread=7)
        return story

    for ours, theirs in [(2, 4), (4, 2), (3, 2)]:
        fault_free = [saving_in_background(theirs), saving_in_background(theirs)]
        assert passes(completion_of(saving_in_background(ours), fault_free=fault_free))
        finding = only(completion_of(saving_in_background(ours, [2]), fault_free=fault_free), "completion")
        assert "ckpt-4/model.pt was not written" in finding.message
