"""Runs that are built as histories, so that a whole search takes no process. The checks are the real ones."""

import itertools

from faultlab.history.model import History
from faultlab.runner.case import Case, judged
from faultlab.scenario import Scenario
from tests.history.builder import Story

STEPS = 5
HANDLER_LINE = 99


class Script:
    """Stands in for every run. The ranks make five all_reduce, and then a barrier.

    After a rank is killed or raises, its peers lose their connections. If `has_bug(faults, scenario, number)`
    is true, they then raise a NameError. It gets the faults that have fired so far, and the run's number.
    """

    def __init__(self, monkeypatch, has_bug=lambda *_: False):
        self.has_bug, self.scenarios, self._numbers = has_bug, [], itertools.count(1)
        monkeypatch.setattr(Case, "run", lambda case, *args, **options: self._run(case, *args, **options))

    def _run(self, case, seed, *, variant, judged_by=None, **_):
        self.scenarios.append(variant)
        number, fired = next(self._numbers), []
        launches = [
            self._launch(launch, index, fired, lambda: self.has_bug(fired, variant, number))
            for index, launch in enumerate(variant.written_launches(), 1)
        ]
        plain = Scenario(run="job.py", ranks=variant.ranks)
        baselines = [History([self._launch(plain, 1, [], lambda: False)]) for _ in range(2)]
        history = History(launches, baselines=baselines)
        (folder := case.out / f"{number:04}").mkdir(parents=True)
        return judged(judged_by(variant, history) if judged_by else variant, history, folder, seed, 0.1)

    def _launch(self, scenario, number, fired, has_bug):
        story = Story(scenario.ranks, number=number)
        for op, nth, line in [*(("all_reduce", n, 10) for n in range(1, STEPS + 1)), ("barrier", 1, 20)]:
            due = [(i, f) for i, f in enumerate(scenario.faults) if (f.at, f.nth) == (op, nth)]
            harmful = [(index, fault) for index, fault in due if fault.do != "delay"]
            fired += [fault for _, fault in due]
            for index, fault in due:
                story.fault(index, fault.rank[0])
            if harmful:
                self._fail(story, harmful[0][1], op, line, has_bug())
                break
            story.collective(op, line=line)
        return story.launch()

    def _fail(self, story, fault, op, line, has_bug):
        victim = fault.rank[0]
        if fault.do == "kill":
            story.exit(victim, signal="SIGKILL")
        else:
            story.crash(victim, origin="injected", line=line)
        waits = [story.block(rank, op, line=line) for rank in story.world if rank != victim]
        if not has_bug:
            story.fail(*waits)
            return
        story.finish(*waits, error="Connection closed by peer")
        for wait in waits:
            story.crash(wait.p, "NameError", "name 'logg' is not defined", line=HANDLER_LINE)


def scenario(**keys):
    return Scenario(name="job", run="job.py", **keys)


def at_barrier(faults, *_):
    return faults[-1].at == "barrier"
