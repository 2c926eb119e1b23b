"""Judged runs to present. Each gives the scenario, the history and the judgement."""

from dataclasses import replace

from faultlab.findings import Finding, Judgement, Untested
from faultlab.history.model import History
from faultlab.scenario import Fault, Scenario
from tests.history.builder import CLOSED, RESET, TIMED_OUT, Story

MARKUP = "[bold red]x[/] </script><script>window.pwned=1</script><img src=x><!-- {{ 7 * 7 }}"
HOSTILE = MARKUP + " \x1b[2J\x1b\x00\x9b\u202e\udcff"


def scenario(*faults, name="demo", **keys):
    return Scenario(name=name, run="-m train", faults=list(faults), **keys)


def failed(check, message, sufferers=(), culprits=(), launch=1, **fields):
    return Finding(
        check, launch, message, check, processes=tuple(sufferers), culprit_processes=tuple(culprits), **fields
    )


def kill(ranks=4, steps=2):
    """Rank 1 is killed, and the last rank notices only at its timeout."""
    story = Story(ranks, timeout=2.0)
    for _ in range(steps):
        story.sleep(0.01)
        story.collective()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    *near, far = [story.block(rank, "all_reduce") for rank in range(ranks) if rank != 1]
    story.sleep(0.007)
    for wait in near:
        story.finish(wait, error=RESET if wait.p % 4 else CLOSED)
    story.sleep(1.997)
    story.fail(far, error=TIMED_OUT)
    history = story.history()
    processes = history.launches[0].processes
    finding = failed(
        "unblock",
        f"rank {ranks - 1} stayed blocked 2.00 s after rank 1 was killed (allowed: 1 s)",
        processes[-1:],
        processes[1:2],
        t=history.launches[0].firings[0].t,
        calls=(processes[-1].calls[-1],),
        detail=("It exchanges no data with rank 1 here.",),
        hint="Destroy the group when a collective raises.",
    )
    fault = Fault(do="kill", rank=1, at="all_reduce", nth=steps + 1)
    return (
        scenario(fault, name="peer-dies", ranks=ranks, expect={"unblocked_within": 1}),
        history,
        Judgement("fail", (replace(finding, code="long-wait"),)),
    )


def stack(*frames, thread="0x00007f01"):
    lines = [f'  File "{file}", line {line} in {function}' for file, line, function in frames]
    return "\n".join([f"Thread {thread} (most recent call first):", *lines, "", ""])


def hang(ranks=8):
    """Rank 1 sleeps while the others wait for it."""
    story = Story(ranks, timeout=1800.0)
    for rank in range(ranks):
        if rank != 1:
            story.block(rank, "barrier")
    story.sleep(0.5)
    story.stuck()
    history = story.history()
    processes = history.launches[0].processes
    for process in processes:
        process.stacks = stack(("/project/train.py", 20 if process.rank == 1 else 31, "main"))
    waiters = [process for process in processes if process.rank != 1]
    calls = tuple(process.calls[-1] for process in waiters)
    finding = failed("hang", "rank 1 never came to barrier #1", waiters, processes[1:2], calls=calls)
    return scenario(ranks=ranks), history, Judgement("fail", (finding,))


def hostile():
    """Every text that a program or a scenario can choose is HOSTILE."""
    story = Story(2)
    story.process("service", HOSTILE)
    story.fault(0, 0, at=f"point:{HOSTILE}")
    story.finish(story.block(0, "store.get", keys=[HOSTILE]), error=HOSTILE)
    story.value(0, HOSTILE, [HOSTILE, float("nan")])
    story.output(0, f"out {HOSTILE}", f"err {HOSTILE}")
    story.emit("leak", pid=1, command=HOSTILE, owner=0)
    story.crash(0, HOSTILE, HOSTILE)
    history = story.history()
    processes = history.launches[0].processes
    processes[0].stacks = stack((HOSTILE, 1, HOSTILE))
    calls = tuple(processes[0].calls)
    finding = failed("outcome", HOSTILE, processes, detail=(HOSTILE,), hint=HOSTILE, calls=calls)
    plan = scenario(Fault(do="raise", rank=0)).model_copy(update={"name": HOSTILE, "description": HOSTILE})
    return plan, history, Judgement("fail", (finding, finding), (Untested("hostile", HOSTILE),))


def eventful():
    """A partition, a freeze, an abort and a restart under a launcher, and then a second launch."""
    story = Story(0)
    story.process("service", "lighthouse")
    launcher = story.launcher()
    ranks = [story.rank(rank, 3, launcher=0, parent=launcher) for rank in range(3)]
    story.init(ranks)
    story.sleep(1)
    story.fault(0, ranks[0], at="step")
    for state in ("partitioned", "open"):
        for peer in ranks[1:]:
            story.emit("link", ranks[0], target=peer, state=state, store=False, fault=0)
        story.sleep(1)
    story.fault(1, ranks[1], at="step")
    wait = story.block(ranks[0], "all_reduce")
    story.abort(ranks[0], wait)
    story.starve(2)
    story.emit("fault_over", ranks[1], index=1)
    story.finish(wait, ended="aborted")
    story.emit("signal", launcher, target=ranks[2], signal="SIGTERM")
    story.exit(ranks[2], signal="SIGTERM")
    story.rank(2, 3, launcher=0, attempt=2, parent=launcher)
    story.sleep(1)
    second = Story(2, number=2)
    second.collective()
    plan = scenario(
        Fault(do="partition", rank=0, at="step", duration=1),
        Fault(do="freeze", rank=1, at="step", duration=2),
        ranks=3,
        then=[{"ranks": 2}],
        expect={"ranks": {1: {"within": 2.5}}},
    )
    return plan, History([story.launch(), second.launch()]), Judgement("pass")
