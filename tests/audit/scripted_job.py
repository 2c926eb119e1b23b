"""A job whose runs are built as histories, from the values that its command gives its options."""

import math

from faultlab.checks import judge
from faultlab.history.model import History
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from tests.checks.training import TrainingStory


class ScriptedJob:
    """Implements `Trials`. A subclass says how the job behaves, and `self.args` has its options' values."""

    time_limit_s = 60.0
    samples = 0  # With 0, the job has no DataLoader.
    passes_on_arguments = True

    def __init__(self, options, **keys):
        keys = {"sandbox": True, "stop_after": {"saves": 3, "unless_short": True}} | keys
        self.scenario = Scenario(**{"run": ["train.py"]} | keys)
        self.defaults, self.args = options, options
        self.runs, self.kept, self.notes = [], [], []

    def step_s(self):
        return 0.1 * self.args.get("batch_size", 5)

    def pause_after(self, step):
        return 0

    def length(self):
        return self.args.get("steps", math.inf)

    def saves_after(self, step):
        return step % self.args.get("save_every", 1000) == 0 or step == self.length()

    def error(self):
        """Return why the job rejects its options, if it does."""

    def fits_in_memory(self):
        return True

    def diverges(self):
        return False

    def epoch_steps(self):
        return math.ceil(self.samples / 2 / self.args["batch_size"])

    def adopt(self, note, **keys):
        self.scenario = self.scenario.replace(**keys)
        self.notes.append(note)

    def discard(self, run):
        self.kept.remove(run)

    def run_without_faults(self, *, until=None, **keys):
        scenario, story = self.scenario.replace(**keys), TrainingStory()
        words = scenario.run[1:] if self.passes_on_arguments else ()
        given = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
        self.args = {name: type(old)(given.get(name, old)) for name, old in self.defaults.items()}
        story.emit("options", 0, options=[_option(name, value) for name, value in self.args.items()])
        if error := self.error():
            for rank in story.world:
                story.crash(rank, "ValueError", error)
        elif not self.fits_in_memory():
            story.emit("out_of_memory", used=8 << 30, available=1 << 20)
        else:
            self._train(story, scenario, until)
        history = History([story.launch()])
        judgement = judge(scenario.replace(stop_after=None), history)
        run = Run(scenario, judgement.verdict, judgement.reasons, story.now, 0, None, history, judgement)
        self.runs.append(run)
        self.kept.append(run)
        return run

    def _train(self, story, scenario, until):
        step, saved, looks_s = 0, [], 2.5
        while step < self.length():
            story.sleep(min(self.step_s() + self.pause_after(step), self.time_limit_s))
            is_looked_at = until and story.now >= looks_s
            if story.now > self.time_limit_s or (is_looked_at and until(_so_far(story), story.now)):
                story.events[0]["time_limit"] = story.now
                story.stuck(early=False)
                story.emit("clock", skipped=0.0, reasons=[], cut_short=True)
                return
            looks_s = 1.5 * story.now if is_looked_at else looks_s
            step += 1
            story.step(step, non_finite="nan" if self.diverges() else None)
            if self.samples:
                facts = {"number": (step - 1) // self.epoch_steps(), "dataset": f"Data of {self.samples}"}
                batch = {"rows": range(min(self.args["batch_size"], 128)), "loader_pass": facts}
                story.emit("trained", 0, batches=[batch | {"is_fed": True, "is_drawn": False}])
            if len(saved) == scenario.stop_after.saves:
                return
            if self.saves_after(step):
                saved.append(f"ckpt-{step}.pt")
                story.write(saved[-1], weight=step)
                if len(saved) > self.args.get("keep_last", math.inf):
                    story.done(0, f"remove:{saved[-1 - self.args['keep_last']]}")


def _so_far(story):
    return story.launch(finished=False)


def _option(name, value):
    kind = {int: "int", float: "float", str: "text"}[type(value)]
    return {"name": f"--{name}", "parser": "argparse", "kind": kind, "value": value}
