"""Makes the one run of a search in which each rank is a new interpreter.

In a real job each rank has a hash seed of its own, so each iterates over a `set` of strings in another order.
Forks of one warm parent share a seed, and hide the bugs that follow from that. So a search that would pass on
forks also makes one run from a cold start. If only that run fails, a second cold run with one seed for all
ranks shows whether the seeds are the cause.

The cold run is compared with no other run. A sound job may well save a list in the order of a set, or add up
its losses in that order, and its warm runs still agree with each other.
"""

from __future__ import annotations

import os
from typing import Any

from faultlab.scenario import Scenario
from faultlab.warm.python_command import HASH_SEED_VARIABLE, fixes_hash_seed

COLD_START_S = 20.0  # Every rank has to import torch.
_ROOMY_LIMIT_S = 45.0  # A longer time limit has room for a cold start.
_NO_COMPARISON = {"same_as_baseline": None, "resumes": None, "complete_on_success": False}

ONLY_FORKS = "as `start_method` is warm, all ranks had one hash seed, whereas those of a real job differ"
DEPENDS_ON_SEEDS = (
    f"it depends on the hash seed, which differs between ranks: it passed with {HASH_SEED_VARIABLE}=0"
)
ONLY_COLD = "it showed from a cold start, also with one hash seed for all ranks, and not from a warm one"
SORT_THE_SET = (
    "Each rank iterates over a set of strings in its own order. Iterate over `sorted(...)` instead."
)


def is_fixed(scenario: Scenario) -> bool:
    """Return whether the user has given all ranks one hash seed, as forks have."""
    return all(fixes_hash_seed({**os.environ, **launch.env}) for launch in scenario.launches())


def is_asked_to_fork(scenario: Scenario) -> bool:
    return "start_method" in scenario.model_fields_set and scenario.start_method == "warm"


def needs_cold_run(scenario: Scenario) -> bool:
    return "start_method" not in scenario.model_fields_set and not is_fixed(scenario)


def started_cold(scenario: Scenario) -> Scenario:
    """Return the scenario with a cold start, and with time for it."""
    # Add time only where it is needed, as a timeout could then end a wait that was a hang before.
    if scenario.time_limit <= _ROOMY_LIMIT_S:
        return scenario.replace(start_method="cold", time_limit=scenario.time_limit + COLD_START_S)
    return scenario.replace(start_method="cold")


def with_own_seeds(scenario: Scenario) -> Scenario:
    """Return the scenario of the cold run."""
    first, *later = (launch.expect.given_keys() | _NO_COMPARISON for launch in scenario.written_launches())
    then = [entry.given_keys() | {"expect": keys} for entry, keys in zip(scenario.then, later, strict=True)]
    keys: dict[str, Any] = {"expect": first, "then": then or None}
    return started_cold(scenario.replace(**keys))


def with_one_seed(scenario: Scenario) -> Scenario:
    return scenario.replace(env=scenario.env | {HASH_SEED_VARIABLE: "0"})
