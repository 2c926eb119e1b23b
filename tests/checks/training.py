"""Stories of a job that trains, saves and resumes, with its state recorded.

Weights and file contents are words: equal words stand for equal tensors.
"""

import hashlib

from faultlab.checks import judge
from faultlab.history.model import History
from faultlab.protocol.events import DIGEST_LENGTH
from faultlab.scenario import Scenario
from tests.history.builder import WORLD, Story

STEPS = 4
KILL = {"do": "kill", "rank": 1, "at": "step"}


def digest(word):
    return hashlib.sha256(str(word).encode()).hexdigest()[:DIGEST_LENGTH]


class TrainingStory(Story):
    """Ranks under DDP. With no fault and no `seed`, the weights after step 2 are the word "2"."""

    def __init__(self, number=1, *, seed="", ranks=2):
        super().__init__(ranks, number=number)
        self.events[0]["state"] = True
        self.seed = seed
        self._layouts = [next(self._numbers) for _ in self.world]
        for p, n in zip(self.world, self._layouts, strict=True):
            self.emit("parameters", p, n=n, names=["Net.weight"], groups=[WORLD])

    def enter(self, variables, ranks=None):
        """Enter a step with these variables. Each is a number, or the fields of a `Variable`."""
        changed = {name: v if isinstance(v, tuple) else ("number", v) for name, v in variables.items()}
        changed = {name: [kind, str(text), *rest] for name, (kind, text, *rest) in changed.items()}
        for p in ranks or self.world:
            self.emit("snapshot", p, changed=changed)

    def restore(self, what, line, ranks=None):
        for p in ranks or self.world:
            self.emit("restore", p, what=what, site=["train.py", line])
        return self

    def step(self, step, *, weights=None, non_finite=None, by_rank=None, **samples):
        """Take a step. `weights` has a word for each rank, and `samples` replace the usual ones."""
        before, after = f"{self.seed}{step - 1}", f"{self.seed}{step}"
        usual = {
            "weights": [before, after],
            "optimizer": [before, after],
            "gradients": [2, 1],
            "epsilon": 1e-7,
        }
        usual |= {"rates": "0.1", "generators": {"torch": after}}
        usual |= {"weights": samples.pop("between", usual["weights"])} | samples
        self.collective(native=True)
        for p, word in zip(self.world, weights or [after] * len(self.world), strict=True):
            self.done(p, "step")
            found = [[0, non_finite]] if non_finite else []
            own = usual | (by_rank(p) if by_rank else {})
            self.emit(
                "weights", p, parameters=self._layouts[p], digests=digest(word), non_finite=found, step=own
            )

    def done(self, p, op, **detail):
        call = self.call(p, op, thread=detail.pop("thread", 1000 + p), **detail)
        self.emit("done", p, call=call.n)
        return call

    def write(
        self, path, p=0, *, form=None, non_finite=None, numbers=None, thread=None, more=None, **tensors
    ):
        """Write a file. `more` replaces fields of its content."""
        call = self.done(p, f"write:{path}", mode="truncate", thread=thread or 1000 + p)
        self.emit("file_closed", p, call=call.n, size=100)
        content = {
            "format": form or ("tensors" if tensors else "numbers"),
            "tensors": {name: f"float32[{len(str(word))}] {digest(word)}" for name, word in tensors.items()},
            "numbers": {name: str(number) for name, number in (numbers or {}).items()},
            "non_finite": non_finite or {},
        }
        self.emit("file_content", p, call=call.n, **content | (more or {}))

    def save(self, step, *, ranks=(0, 1), thread=None, **tensors):
        self.write(f"ckpt-{step}/model.pt", thread=thread, **{"weight": f"{self.seed}{step}"} | tensors)
        for p in ranks:
            self.write(f"ckpt-{step}/rng_{p}.pt", p, thread=thread, state=f"{self.seed}{step}{p}")

    def load(self, step, *, ranks=(0, 1)):
        for p in self.world:
            self.done(p, f"read:ckpt-{step}/model.pt")
        for p in ranks:
            self.done(p, f"read:ckpt-{step}/rng_{p}.pt")
        return self

    def train(self, first=1, last=STEPS):
        """Take these steps, and save after every second one."""
        for step in range(first, last + 1):
            self.step(step)
            if step % 2 == 0:
                self.save(step)
        return self

    def killed(self, at="step"):
        """Fire `KILL`, and let the other ranks fail."""
        self.fault(0, 1, at=at)
        self.exit(1, signal="SIGKILL")
        self.fail(*[self.block(p, "all_reduce") for p in self.world if p != 1])
        return self


def judged(*stories, fault_free=None, faults=(KILL,), **expect):
    fault_free = fault_free or [TrainingStory().train(), TrainingStory().train()]
    history = History([story.launch() for story in stories], [story.history() for story in fault_free])
    scenario = Scenario(run="train.py", ranks=len(stories[0].world), faults=list(faults), expect=expect)
    return judge(scenario, history)
