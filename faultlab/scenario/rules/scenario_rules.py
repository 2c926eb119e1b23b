"""Which keys of a scenario go together: ranks in range, and names that refer to something."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from faultlab.scenario.base import apply, under
from faultlab.scenario.placeholders import PATTERN, RUN_TIME_NAME, literal
from faultlab.scenario.problems import Flaw, KeyPath, unknown
from faultlab.scenario.vocabulary import TARGETS

if TYPE_CHECKING:
    from faultlab.scenario.fault import Fault
    from faultlab.scenario.model import Launch, Scenario

# pytest gives these marker names a meaning, and its -m expressions the last three.
_RESERVED_TAGS = (
    "skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "faultlab", "timeout",
    "and", "or", "not",
)  # fmt: skip


def flaws(scenario: Scenario) -> Iterator[Flaw]:
    return apply(scenario, _launch, _then, _tags, _matrix, _copy_cwd, _resumes_last)


def _then(scenario: Scenario) -> Iterator[Flaw]:
    for index, entry in enumerate(scenario.then):
        yield from under(("then", index), apply(entry, partial(_entry, scenario)))


def _entry(scenario: Scenario, entry: Launch) -> Iterator[Flaw]:
    # A flaw in an inherited key is reported where that key is written.
    launch = scenario._followed_by(entry)
    return (flaw for flaw in _launch(launch) if flaw.path[0] in entry.model_fields_set)


def _launch(launch: Scenario) -> Iterator[Flaw]:
    return apply(
        launch,
        _one_program,
        _unfilled,
        _services,
        _faults,
        _ids,
        _expect,
        _resume_args,
        _expected_ranks,
        _known_bug,
    )


def _tags(scenario: Scenario) -> Iterator[Flaw]:
    for index, tag in enumerate(scenario.tags):
        if tag in _RESERVED_TAGS:
            yield Flaw(("tags", index), f"{tag!r} means something else to pytest; choose another tag")


def _matrix(scenario: Scenario) -> Iterator[Flaw]:
    if scenario.matrix:
        yield Flaw(("matrix",), "a Scenario is one case; give `matrix` in a file, or as a keyword of run()")


def _copy_cwd(scenario: Scenario) -> Iterator[Flaw]:
    if scenario.copy_cwd and not (scenario.cwd and literal(scenario.cwd)):
        yield Flaw(("copy_cwd",), "has no folder to copy; name one that exists in `cwd`, such as `cwd: .`")
    if scenario.copy_exclude and not (scenario.copy_cwd or scenario.has_private_copy):
        yield Flaw(("copy_exclude",), "has no copy to leave files out of; add `copy_cwd: true`")


def _one_program(launch: Scenario) -> Iterator[Flaw]:
    if launch.run and launch.command:
        yield Flaw(("command",), "stands in place of `run`; remove one of the two", in_key=True)


def _unfilled(launch: Scenario) -> Iterator[Flaw]:
    """Files and keywords have these filled in or reported by now; `Scenario(...)` has not."""
    texts = {
        "run": launch.run or (),
        "command": chain(*launch.command),
        "services": chain(*launch.services.values()),
        "env": launch.env.values(),
        "cwd": [launch.cwd or ""],
    }
    for key, words in texts.items():
        for match in chain(*map(PATTERN.finditer, words)):
            if match[1] is not None and not RUN_TIME_NAME.fullmatch(match[1]):
                remedy = "give these keys in a file or as keywords of run(), or write $${ for a literal ${"
                yield Flaw((key,), f"{match[0]} has no value in a finished Scenario; {remedy}")


def _services(launch: Scenario) -> Iterator[Flaw]:
    for name in launch.services:
        # Older scenarios may have a service named `children`, which is unclear only as a target.
        is_unambiguous = name.lower() == "children" and all(f.target != "children" for f in launch.faults)
        if name.lower() in TARGETS and not is_unambiguous:
            yield Flaw(("services", name), f"{name!r} is a built-in target; rename the service", in_key=True)


def _faults(launch: Scenario) -> Iterator[Flaw]:
    rules: list[Callable[[Fault], Iterable[Flaw]]] = [
        partial(rule, launch) for rule in (_rank, _group, _peers, _launcher, _target, _attempt)
    ]
    for index, fault in enumerate(launch.faults):
        yield from under(("faults", index), [*fault._flaws(), *apply(fault, *rules)])


def _in_range(launch: Scenario, path: KeyPath, ranks: Iterable[int | str] | None) -> Iterator[Flaw]:
    # A command chooses its own world size, and so does a marked test unless the scenario gives one.
    if launch.command or not (launch.run or "ranks" in launch.model_fields_set):
        return
    for rank in ranks or ():
        if isinstance(rank, int) and rank >= launch.ranks:
            remedy = f"the highest is {launch.ranks - 1}, so lower it or raise `ranks`"
            yield Flaw(path, f"rank {rank} is out of range with `ranks: {launch.ranks}`; {remedy}")


def _rank(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    return _in_range(launch, ("rank",), fault.rank)


def _group(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    return _in_range(launch, ("group",), fault.group)


def _peers(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    yield from _in_range(launch, ("peers",), fault.peers)
    if len(fault.peers or ()) == 1 and fault.peers == fault.rank:
        yield Flaw(("peers",), "a rank has no link to itself; name another rank, or store")


def _launcher(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    if fault.launcher is not None and fault.launcher >= (count := len(launch.command)):
        remedy = f"use 0 to {count - 1}" if count else "only `command` has launchers"
        yield Flaw(("launcher",), f"there is no launcher {fault.launcher}; {remedy}")


def _target(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    if fault.target not in TARGETS and fault.target not in launch.services:
        yield Flaw(("target",), unknown("target or service", fault.target, [*TARGETS, *launch.services]))
    elif fault.target == "launcher" and not launch.command:
        yield Flaw(("target",), "only `command` has a launcher; use `command`, or another target")


def _attempt(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    if (fault.attempt or 1) > 1 and launch.run:
        yield Flaw(
            ("attempt",), "`run` starts each rank once; use a `command` that restarts ranks, or `then`"
        )


def _ids(launch: Scenario) -> Iterator[Flaw]:
    leaders: dict[str, str | None] = {}
    for index, fault in enumerate(launch.faults):
        if fault.id in leaders:
            yield Flaw(("faults", index, "id"), f"another fault is already {fault.id!r}; rename one")
        elif fault.id is not None:
            leaders[fault.id] = fault.follows
    for index, fault in enumerate(launch.faults):
        if fault.follows is not None and fault.follows not in leaders:
            yield Flaw(("faults", index, "follows"), unknown("fault id", fault.follows, leaders))
        elif cycle := _cycle(fault.id, leaders):
            yield Flaw(("faults", index, "follows"), f"forms a cycle ({cycle}); remove one `follows`")


def _cycle(start: str | None, leaders: dict[str, str | None]) -> str | None:
    seen: dict[str, None] = {}
    name = start
    while name is not None and name not in seen:
        seen[name] = None
        name = leaders.get(name)
    return " -> ".join([*seen, name]) if name is not None and name == start else None


def _expect(launch: Scenario) -> Iterator[Flaw]:
    yield from under(("expect",), launch.expect._flaws())
    if launch.expect.command_exit and launch.run:
        message = "applies only to a `command`; for the ranks of a `run`, write `ranks: {all: {exit: ...}}`"
        yield Flaw(("expect", "command_exit"), message, in_key=True)


def _resume_args(launch: Scenario) -> Iterator[Flaw]:
    takes_none = launch.function or not (launch.run or launch.command)
    if launch.expect.resumes and launch.expect.resumes.args and takes_none:
        yield Flaw(("expect", "resumes", "args"), "a function takes no arguments; use `env` instead")


def _resumes_last(scenario: Scenario) -> Iterator[Flaw]:
    places: list[KeyPath] = [(), *(("then", index) for index in range(len(scenario.then)))]
    for path, launch in zip(places[:-1], [scenario, *scenario.then], strict=False):
        if launch.expect.resumes:
            message = (
                "launches the job again by itself, so none can follow it; remove it or the later launches"
            )
            yield Flaw((*path, "expect", "resumes"), message, in_key=True)


def _expected_ranks(launch: Scenario) -> Iterator[Flaw]:
    for rank in launch.expect.ranks:
        for flaw in _in_range(launch, ("expect", "ranks", rank), [rank]):
            yield flaw._replace(in_key=True)


def _known_bug(launch: Scenario) -> Iterator[Flaw]:
    if launch.known_bug and not launch.then and set(launch.known_bug.fails) <= set(launch.expect.ignore):
        yield Flaw(("known_bug", "fails"), "`expect.ignore` leaves this check out; remove it there")
