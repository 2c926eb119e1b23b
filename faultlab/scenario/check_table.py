"""The table of checks. By default, each is the function `check` in `faultlab/checks/NAME.py`."""

from typing import NamedTuple


class Check(NamedTuple):
    """What a scenario must know about one check."""

    name: str
    keys: tuple[str, ...] = ()  # The keys under `expect` that the check judges.
    module: str | None = None  # Set this for a small check that shares a module, as `check_NAME`.
    on_request: bool = False  # The check can fail only if the scenario asks something of it.


# The order matters. If two findings begin at the same moment, the check that is listed first is the cause.
TABLE = (
    Check("mismatch"),
    Check("abort", ("abort_within",), module="waits"),
    Check("unblock", ("unblocked_within",), module="waits", on_request=True),
    Check("hang", module="waits"),
    Check("outcome", ("command_exit",)),
    Check("divergence", ("replicas_agree",), module="weights"),
    Check("finite", ("finite",), module="weights"),
    Check("writers"),
    Check("samples", ("distinct_samples",), module="samples", on_request=True),
    Check("resume", ("resumes",), module="resume", on_request=True),
    Check("completion", ("complete_on_success",)),
    Check("cleanup", ("cleanup",), module="leftovers"),
    Check("leak", ("store_removed",), module="leftovers"),
    Check("dump", module="leftovers", on_request=True),
    Check("values", ("values", "agree"), module="values", on_request=True),
    Check("baseline", ("same_as_baseline",), on_request=True),
    Check("store", ("store_ops",), module="values", on_request=True),
)

CHECKS = tuple(check.name for check in TABLE)
