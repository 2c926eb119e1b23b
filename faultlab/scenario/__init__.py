"""The scenario, which names a program, the faults to inject and what must hold afterwards.

A file becomes a list of frozen `Scenario` objects in four steps, which `loader` drives:

1. `reader` parses the YAML into plain data, and remembers where each key was written.
2. `expansion` makes one case for each combination of the matrix, and fills in the placeholders.
3. The models (`model`, `launch`, `fault`, `expect`, `sandbox`, `stop_after` and `audit`) check each value
   with the types in `fields`, and then apply their rules about which keys go together. `presence` looks for
   the programs.
4. `unused` warns about keys that have no effect.

No step stops at the first mistake, so the user sees all problems at once, each with its line. In the other
direction, `writer` turns a model into YAML, `masking` keeps secrets out of what is stored, `portable` makes
its paths fit for another checkout, and `saving` edits a file for `--save-as`.
"""

from faultlab.scenario.audit import Acceptance, AuditSettings
from faultlab.scenario.audit_flags import AuditFlags
from faultlab.scenario.expect import Expect, KnownBug, RankExpect, Resumes, StoreOps, ValueExpect
from faultlab.scenario.fault import Fault
from faultlab.scenario.loader import build, load, load_all, parse_fault
from faultlab.scenario.model import Scenario, ScenarioKeys, dump, schema
from faultlab.scenario.problems import Problem, ScenarioError
from faultlab.scenario.sandbox import Sandbox
from faultlab.scenario.sandbox_flags import SandboxFlags, protected
from faultlab.scenario.stop_after import StopAfter
from faultlab.scenario.unused import warnings_of
from faultlab.scenario.vocabulary import parse_duration

__all__ = [
    "Acceptance",
    "AuditFlags",
    "AuditSettings",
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
    "StopAfter",
    "StoreOps",
    "ValueExpect",
    "build",
    "dump",
    "load",
    "load_all",
    "parse_duration",
    "parse_fault",
    "protected",
    "schema",
    "warnings_of",
]
