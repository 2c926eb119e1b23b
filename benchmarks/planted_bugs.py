"""The bugs that `benchmarks/audit.py` plants, and what a right finding says about each.

A bug's lines are marked in its program: a line that ends in `# mark: a, b` is a line to change for the bugs
`a` and `b`. The marks `save` and `load` are on the lines that write and read a checkpoint.
"""

import re
from pathlib import Path
from typing import NamedTuple

from faultlab.audit.questions import QUESTIONS

PLANTED = Path(__file__).parent / "planted"
CLUSTER_QUESTIONS = ("nodes", "resize")
SCRIPT = "train.py"  # Each program is audited under this name.


class Program(NamedTuple):
    source: Path
    questions: tuple[str, ...]  # The program passes all of these when no bug is planted.

    def marks(self) -> dict[str, set[int]]:
        lines: dict[str, set[int]] = {}
        for number, line in enumerate(self.source.read_text().splitlines(), 1):
            for name in filter(None, line.partition("  # mark: ")[2].split(", ")):
                lines.setdefault(name, set()).add(number)
        return lines


TRAINER = Program(PLANTED / "trainer.py", tuple(QUESTIONS))
# This one has no SIGTERM handler, would save a NaN in its running statistics, and is written for one node.
FINETUNER = Program(PLANTED / "finetuner.py", ("clean", "crash", "resume", "stall", "disk", "race"))


class Bug(NamedTuple):
    name: str
    question: str  # the question that should show it
    code: str
    also: str = ""  # a second code whose definition fits as well
    is_omission: bool = False  # The repair adds code, so there may be no line to change.
    severity: str = "failure"
    report: str = ""  # the public report that it is modelled on, as a repository and number on GitHub

    @property
    def program(self) -> Program:
        return FINETUNER if self.report else TRAINER

    def has_right_code(self, finding: dict) -> bool:
        return finding["code"] in filter(None, (self.code, self.also))

    def has_right_line(self, finding: dict) -> bool:
        """For an omission, a finding may also blame no line, and show both the save and the load."""
        marks = self.program.marks()
        if finding["site"] or not self.is_omission:
            return bool(_lines_in(finding["site"] or "") & marks.get(self.name, set()))
        shown = _lines_in(finding["shown"])
        return bool(shown & marks["save"] and shown & marks["load"])


def _lines_in(text: str) -> set[int]:
    return {int(number) for number in re.findall(rf"\b{re.escape(SCRIPT)}:(\d+)", text)}


BUGS = [
    Bug("bypasses_ddp", "clean", "replicas-differ"),
    Bug("rate_from_local_loss", "clean", "replicas-differ"),
    Bug("swallows_errors", "crash", "false-success"),
    Bug("handler_has_a_typo", "crash", "broken-handler"),
    Bug("leaves_its_monitor", "crash", "leaked-process"),
    Bug("waits_for_a_replacement", "crash", "never-ends"),
    Bug("optimizer_not_loaded", "resume", "state-not-restored", is_omission=True),
    Bug("optimizer_on_rank_0_only", "resume", "state-not-restored"),
    Bug("scheduler_not_loaded", "resume", "learning-rate", is_omission=True),
    Bug("rng_not_loaded", "resume", "random-state", is_omission=True, severity="warning"),
    Bug("rng_of_rank_0", "resume", "random-state", also="state-of-another-rank"),
    Bug("epoch_starts_over", "resume", "samples", is_omission=True),
    Bug("epoch_forgotten", "resume", "samples"),
    Bug("step_off_by_one", "resume", "state-not-restored", also="samples"),
    Bug("saves_in_place", "resume", "torn-checkpoint"),
    Bug("prunes_before_saving", "resume", "checkpoint-lost"),
    Bug("stale_staging_folder", "resume", "resume-fails"),
    Bug("group_without_timeout", "stall", "timeout-not-inherited"),
    Bug("stops_without_agreement", "preempt", "ranks-disagree-on-sigterm"),
    Bug("exits_0_on_sigterm", "preempt", "false-success"),
    Bug("saves_inside_handler", "preempt", "collective-in-handler"),
    Bug("slow_upload_first", "preempt", "grace-exceeded"),
    Bug("save_error_only_logged", "disk", "false-success"),
    Bug("renames_before_peers_finish", "race", "torn-checkpoint", also="uncaught-exception"),
    Bug("skips_nan_alone", "nan", "ranks-disagree-on-nan"),
    Bug("crash_folder_of_rank_0", "crash", "broken-handler"),
    Bug("typo_on_sigusr1", "preempt", "broken-handler"),
    Bug("every_node_saves", "nodes", "two-nodes-write-one-file"),
    Bug("samples_by_local_rank", "nodes", "ranks-share-samples"),
    Bug("marker_in_temporary_folder", "nodes", "path-on-another-node"),
    Bug("each_rank_looks", "nodes", "path-on-another-node", severity="warning"),
    Bug("checks_after_barrier", "nodes", "stale-look-up", also="path-on-another-node", severity="warning"),
    Bug("optimizer_tied_to_size", "resize", "state-not-restored", is_omission=True),
    Bug("position_in_steps", "resize", "samples-after-resize", is_omission=True, severity="warning"),
    Bug("generator_for_each_rank", "resize", "resize-fails", severity="warning"),
    Bug("scaler_not_saved", "resume", "state-not-restored", is_omission=True, report="allenai/tango#154"),
    Bug("keys_match_nothing", "resume", "state-not-restored", report="hexgrad/kokoro#368"),
    Bug("buffers_not_saved", "resume", "state-not-restored", report="torch/nn#1165"),
    Bug("resumes_from_average", "resume", "state-not-restored", report="ultralytics/ultralytics#9426"),
    Bug("patience_reset", "resume", "state-not-restored", report="Lightning-AI/pytorch-lightning#1463"),
    Bug("moments_saved_as_half", "resume", "state-changed-by-save", report="ultralytics/ultralytics#24085"),
    Bug("saves_before_scheduler", "resume", "learning-rate", report="Lightning-AI/pytorch-lightning#7637"),
    Bug("accumulation_ignored", "resume", "samples", report="huggingface/transformers#5605"),
    Bug("skips_in_every_epoch", "resume", "samples", report="allenai/open-instruct#681"),
    Bug("newest_by_name", "resume", "checkpoint-lost", report="nvidia-cosmos/cosmos-rl#232"),
]
