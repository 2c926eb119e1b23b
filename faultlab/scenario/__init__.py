"""The frozen, typed scenario, and YAML in and out."""

from faultlab.scenario.expect import Expect, KnownBug, RankExpect, StoreOps, ValueExpect
from faultlab.scenario.fault import Fault
from faultlab.scenario.keys import ScenarioKeys
from faultlab.scenario.model import Scenario
from faultlab.scenario.placeholders import fill, port_names
from faultlab.scenario.problems import Problem, ScenarioError
from faultlab.scenario.units import parse_duration
from faultlab.scenario.vocabulary import CHECKS
from faultlab.scenario.writer import dump

__all__ = [
    "CHECKS",
    "Expect",
    "Fault",
    "KnownBug",
    "Problem",
    "RankExpect",
    "Scenario",
    "ScenarioError",
    "ScenarioKeys",
    "StoreOps",
    "ValueExpect",
    "dump",
    "fill",
    "parse_duration",
    "port_names",
]
