"""The frozen, typed scenario, and YAML in and out."""

from faultlab.scenario.check_table import CHECKS
from faultlab.scenario.expect import Expect, KnownBug, RankExpect, Resumes, StoreOps, ValueExpect
from faultlab.scenario.fault import Fault
from faultlab.scenario.json_schema import schema
from faultlab.scenario.keys import ScenarioKeys
from faultlab.scenario.model import Scenario
from faultlab.scenario.placeholders import fill, port_names
from faultlab.scenario.problems import Problem, ScenarioError
from faultlab.scenario.rules.unused import reasons_invalid, warnings_of
from faultlab.scenario.sandbox import Sandbox
from faultlab.scenario.sandbox_flags import SandboxFlags, protected
from faultlab.scenario.units import parse_duration
from faultlab.scenario.yaml.finder import find
from faultlab.scenario.yaml.loader import build, load, load_all, parse_fault
from faultlab.scenario.yaml.writer import dump

__all__ = [
    "CHECKS",
    "Expect",
    "Fault",
    "KnownBug",
    "Problem",
    "RankExpect",
    "Resumes",
    "Sandbox",
    "SandboxFlags",
    "Scenario",
    "ScenarioError",
    "ScenarioKeys",
    "StoreOps",
    "ValueExpect",
    "build",
    "dump",
    "fill",
    "find",
    "load",
    "load_all",
    "parse_duration",
    "parse_fault",
    "port_names",
    "protected",
    "reasons_invalid",
    "schema",
    "warnings_of",
]
