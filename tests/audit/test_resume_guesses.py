"""Which checkpoint is the newest, which arguments are guessed, and what a trial shows, on built histories."""

import pytest

from faultlab.audit import resume_guesses
from faultlab.audit.resume_trials import Use, has_read_whole_state, use_in
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import fill_checkpoint, without_checkpoint
from faultlab.training.checkpoints import checkpoints_of, newest_checkpoint
from faultlab.training.model import Training
from tests.checks.training import TrainingStory

OPTIMIZER = {"param_groups.0.lr": 0.1}


def single(story, step, path="out/step_{:03}.pt", **keys):
    story.write(path.format(step), weight=str(step), numbers=OPTIMIZER, **keys)


def in_place(story, step, **keys):
    single(story, step, "last.pt", **keys)


def dated(story, step):
    single(story, step, "runs/20240131/saves/last.pt")


def split(story, step):
    story.write(f"out/model_{step:03}.pt", weight=str(step))
    story.write(f"out/optim_{step:03}.pt", momentum=f"m{step}", numbers=OPTIMIZER)


def folder_and_export(story, step):
    story.save(step)
    story.write("export.pt", weight=str(step))


def models_in_folders(story, step):
    if step == 4:
        story.write("out/unet/model.pt", weight=str(step))
    else:
        story.write(f"out/step-{step}/unet/model.pt", weight=str(step))
        story.write(f"out/step-{step}/optimizer.pt", momentum=f"m{step}", numbers=OPTIMIZER)


def trained(save, first=1, last=6, number=1, *, counts=True, story=None):
    story = story or TrainingStory(number)
    for step in range(first, last + 1):
        story.enter({"step": step} if counts else {})
        story.step(step)
        if step % 2 == 0 and save:
            save(story, step)
    return story


def after(*stories, save, **keys):
    return Training([story.launch() for story in stories], Training([trained(save, **keys).launch()]))


def checkpoints(save):
    return checkpoints_of(Training([trained(save).launch()]))


@pytest.mark.parametrize(
    ("save", "begun", "newest"),
    [
        (single, single, "out/step_004.pt"),
        (single, lambda story, step: single(story, step, form="damaged"), "out/step_002.pt"),
        (in_place, lambda story, step: in_place(story, step, form="damaged"), "last.pt"),
        (split, lambda story, _: story.write("out/model_004.pt", weight="4"), "out/model_002.pt"),
        (folder_and_export, lambda story, step: story.save(step, ranks=[0]), "ckpt-2"),
        (folder_and_export, TrainingStory.save, "ckpt-4"),
    ],
    ids=["whole", "torn", "torn in place", "lacks a file", "folder lacks a file", "only the export is left"],
)
def test_the_newest_checkpoint_is_the_last_that_was_whole(save, begun, newest):
    story = trained(begun, 3, 4, story=trained(save, last=2)).killed()
    assert newest_checkpoint(after(story, save=save)).path == newest


def test_there_is_no_checkpoint_before_the_first_save():
    assert newest_checkpoint(after(trained(single, last=1).killed(), save=single)) is None


def relaunch(path, first, last=6, *, restores=False, counts=True):
    story = TrainingStory(2)
    if path:
        story.done(0, f"read:{path}")
    if restores:
        story.restore("optimizer", 9)
    return trained(None, first, last, story=story, counts=counts)


@pytest.mark.parametrize("counts", [True, False], ids=["with a counter", "with none"])
@pytest.mark.parametrize(
    ("path", "first", "restores", "use"),
    [
        ("out/step_004.pt", 5, False, Use.RESUMES),
        ("out/step_002.pt", 3, True, Use.RESUMES_OLDER),
        ("out/step_004.pt", 1, True, Use.RESTARTS),
        ("out/step_004.pt", 1, False, Use.STARTS_ANEW),
        ("out/step_004.pt", 7, True, Use.TAKES_NO_STEP),
        ("data.pt", 1, False, Use.IGNORES),
    ],
)
def test_a_trial_tells_resuming_from_other_uses(path, first, restores, use, counts):
    killed = trained(single, last=5, counts=counts).killed()
    again = relaunch(path, first, restores=restores, counts=counts)
    assert use_in(after(killed, again, save=single, counts=counts)) is use


@pytest.mark.parametrize(
    ("save", "path", "is_whole"), [(single, "out/step_004.pt", True), (split, "out/model_004.pt", False)]
)
def test_a_crash_on_part_of_the_state_may_be_the_fault_of_the_guess(save, path, is_whole):
    again = relaunch(path, 7)
    again.crash(0, "KeyError", "'optimizer'")
    training = after(trained(save, last=5).killed(), again, save=save)
    assert (use_in(training), has_read_whole_state(training)) == (Use.CRASHES, is_whole)


def option(name, kind="text", value=None, **keys):
    return {"name": name, "parser": "argparse", "kind": kind, "value": value, **keys}


def guessed(options, save=single, *, is_confined=True):
    guesses = resume_guesses.guesses(options, checkpoints(save)[-1], is_confined=is_confined)
    return [" ".join(guess.args) for guess in guesses]


@pytest.mark.parametrize(
    ("likely", "first"),
    [
        (option("--resume"), "--resume ${checkpoint}"),
        (option("--resume", "flag", False), "--resume"),
        (option("--resume", help="a path, or 'auto'"), "--resume auto"),
        (
            option("--ckpt_path", help='Training is resumed from it, or from "last"'),
            "--ckpt_path ${checkpoint}",
        ),
        (option("--resume-from-step", "int", -1), "--resume-from-step ${step}"),
        (option("--from_resume", "int", 0, choices=["0", "1"]), "--from_resume 1"),
        (option("--load-dir"), "--load-dir ${checkpoint.folder}"),
        (option("--start", value="scratch"), "--start resume"),
    ],
)
def test_the_likely_option_is_tried_first(likely, first):
    decoys = [
        option("--init-from"),
        option("--no-resume-opt", "flag", False),
        option("--eval", "flag", False),
    ]
    assert guessed([*decoys, likely])[0] == first


def test_a_keyword_that_only_the_source_names_is_tried_first(tmp_path):
    (tmp_path / "train.py").write_text("if args.resume_from == 'latest' or args.mode == 'auto': pass")
    options = resume_guesses.with_keywords([option("--resume-from")], [str(tmp_path / "train.py")])
    assert guessed(options)[:2] == ["--resume-from latest", "--resume-from ${checkpoint}"]


@pytest.mark.parametrize(("name", "words"), [("--force", ("--force",)), ("--force-quick-gelu", ())])
def test_only_a_switch_about_old_output_is_tried_on_a_job_that_refuses_it(name, words):
    assert resume_guesses.allowing_old_output([option(name, "flag", False)]) == words


def test_a_switch_is_also_tried_with_the_earlier_run_folder():
    options = [option("--resume", "flag", False), option("--output-dir")]
    assert guessed(options, dated)[:2] == ["--resume", "--resume --output-dir ${checkpoint.folder}/.."]


def test_an_unknown_option_is_tried_only_in_the_sandbox():
    options = [option("--wipe", "flag", False), option("--restart", "flag", False), option("--dest")]
    assert (len(guessed(options)), guessed(options, is_confined=False)) == (3, [])


def test_an_optimizer_in_a_file_of_its_own_is_offered_too():
    options = [option("--optimizer-state"), option("--no-load-rng", "flag", False)]
    more = resume_guesses.restoring_more(options, checkpoints(split)[-1])
    assert list(more) == [("--optimizer-state", "${checkpoint.folder}/optim_${step.padded}.pt")]


@pytest.mark.parametrize(
    ("save", "given", "used"),
    [
        (single, "--from ./out/step_900.pt", "--from ${checkpoint}"),
        (single, "from=out/step_002", "from=out/step_${step.padded}"),
        (single, "--from out --seed 2 --data v6/part_2.pt", "--from out --seed 2 --data v6/part_2.pt"),
        (split, "out/model_002.pt out/optim_002.pt", "${checkpoint} out/optim_${step.padded}.pt"),
        (TrainingStory.save, "--tag ckpt-2", "--tag ${checkpoint}"),
        (TrainingStory.save, "--from ckpt-2/model.pt", "--from ${checkpoint}/model.pt"),
        (dated, "--from runs/20231224/saves/last.pt", "--from ${checkpoint}"),
        (in_place, "--from last.pt", "--from last.pt"),
    ],
)
def test_a_fixed_checkpoint_gives_way_to_the_newest(save, given, used):
    assert " ".join(resume_guesses.with_newest_by_name(tuple(given.split()), checkpoints(save))) == used


def test_the_placeholders_are_filled_in():
    text = "${checkpoint} ${checkpoint.folder} ${checkpoint.run} ${step} ${step.padded} $${step}"
    assert fill_checkpoint(text, path="a/b", run="a", digits="004") == "a/b a a 4 004 $${step}"


@pytest.mark.parametrize("added", ["--from ${checkpoint}", "--at=${step}", "run.from=${checkpoint}"])
def test_with_no_checkpoint_its_option_is_left_out(added):
    assert without_checkpoint(("train.py", "--amp", *added.split())) == ("train.py", "--amp")


def test_a_first_launch_cannot_name_a_checkpoint():
    with pytest.raises(ValueError, match="can stand only in"):
        Scenario(run=["train.py", "${checkpoint}"])


def test_a_later_export_does_not_stand_for_a_checkpoint_whose_models_have_folders():
    killed = trained(models_in_folders, last=5).killed()
    assert newest_checkpoint(after(killed, save=models_in_folders)).path == "out/step-2"


@pytest.mark.parametrize(("word", "first"), [("epochs=3", ["resume=${checkpoint}"]), ("--epochs=3", [])])
def test_a_job_with_no_known_parser_gets_a_guess_in_the_style_of_its_command(word, first):
    assert guessed(resume_guesses.in_style_of(Scenario(command=[["train", word]])))[:1] == first


@pytest.mark.parametrize(("path", "loads"), [("data/index.pt", False), ("out/step_004.pt", True)])
def test_reading_an_index_of_the_samples_is_no_resume(path, loads):
    killed, again = TrainingStory(), TrainingStory(2)
    killed.write("data/index.pt", names="a")
    again.done(0, f"read:{path}")
    assert after(trained(single, last=5, story=killed).killed(), again, save=single).loads == loads
