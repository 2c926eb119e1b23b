"""The public surface. Once released, a name here may never go, nor change its meaning."""

import inspect
from importlib.metadata import version

import pytest
import typer.main
from typer.testing import CliRunner

import faultlab
from faultlab.cli import app
from faultlab.scenario import Acceptance, AuditSettings, Resumes, Sandbox, StopAfter, StoreOps, ValueExpect

SANDBOX = "--allow-write --allow-network --no-sandbox"
CLUSTER = "--nodes --storage --scheduler"
SEARCH = "--do --at --gpus --clock --time-limit --start-method --ranks -n --jobs -j --seed --json --out"
VERBOSE = "--verbose -v"
KEYS = {
    faultlab.Scenario: """version name description tags run command services ranks backend store comm_timeout
        time_limit env cwd start_method preload values faults expect known_bug then repeat seed matrix
        copy_cwd copy_exclude sandbox clock gpus fixed_entropy stop_after nodes hosts storage scheduler
        audit root_marker""",
    faultlab.Fault: """do rank launcher at key nth when times later id follows group attempt target code grace
        cleanup signal error message errno value gil via scope peers direction by jitter rate duration
        bytes children""",
    faultlab.Expect: """ranks unblocked_within abort_within cleanup leak_grace store_removed values agree
        same_as_baseline store_ops ignore command_exit resumes complete_on_success replicas_agree finite
        distinct_samples""",
    faultlab.RankExpect: "exit raises match output files dump within",
    faultlab.KnownBug: "fails match link strict",
    Sandbox: "write network",
    StopAfter: "steps iterations saves of_at_least unless_short",
    StoreOps: "key by min max",
    Resumes: "args env max_lost ranks hosts accept",
    AuditSettings: "resume saves storage scheduler only for strict jobs accept",
    Acceptance: "code match reason",
    ValueExpect: "equals min max",
}


def words(text):
    return set(text.split())


def test_names():
    assert set(faultlab.__all__) == words(
        "Expect Fault KnownBug Lab RankExpect Run RunFailed Scenario ScenarioError "
        "load point record recovery run strategies"
    )
    assert all(getattr(faultlab, name) for name in faultlab.__all__)
    assert set(faultlab.recovery.__all__) == words("Watchdog abort forced_exit")
    assert set(faultlab.strategies.__all__) == words("faults schedules")


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (faultlab.run, "program / * check out keys"),
        (faultlab.Lab.run, "self program / * check keys"),
        (faultlab.Run.waits, "self rank"),
        (faultlab.load, "path * check_files"),
        (faultlab.point, "name"),
        (faultlab.record, "name value"),
        (faultlab.recovery.abort, "group_or_work"),
        (faultlab.recovery.forced_exit, "code * grace"),
        (faultlab.recovery.Watchdog, "* timeout dump dump_wait then"),
        (faultlab.strategies.faults, "* ranks at do max_nth"),
        (faultlab.strategies.schedules, "* ranks at do max_nth max_faults"),
    ],
)
def test_parameters(function, parameters):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    assert str(inspect.Signature(bare)).strip("()").replace("**", "").split(", ") == parameters.split()


@pytest.mark.parametrize("model", KEYS)
def test_scenario_keys(model):
    assert set(model.model_fields) == words(KEYS[model])


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert {
        name: {flag for param in command.params for flag in param.opts if flag[0] == "-"}
        for name, command in commands.items()
    } == {
        "run": words(
            "--ranks -n --fault --time-limit --start-method --clock --gpus "
            "--repeat --jobs -j --seed --json --out"
            f" {VERBOSE} {SANDBOX} {CLUSTER}"
        ),
        "audit": words(
            "--ranks -n --resume --saves --only --for --strict --time-limit --start-method --clock --gpus "
            f"--jobs -j --seed --json --out --save-as {VERBOSE} {SANDBOX} {CLUSTER}"
        ),
        "sweep": words(f"{SEARCH} {SANDBOX} {CLUSTER} {VERBOSE} --full"),
        "hunt": words(f"{SEARCH} {SANDBOX} {CLUSTER} {VERBOSE} --for --runs"),
        "points": words(f"--ranks -n --gpus --json --out {SANDBOX} {CLUSTER}"),
        "report": words(f"--json {VERBOSE}"),
        "explain": set(),
        "validate": set(),
        "schema": set(),
    }


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"faultlab {version('faultlab')}\n"


def test_pytest_options(pytestconfig):
    options = {name.removeprefix("fault_") for name in vars(pytestconfig.option) if name.startswith("fault_")}
    assert options == words(
        "scenario repeat audit resume saves sweep hunt do at full seed out flakes inject "
        "hash_seeds take_port allow_write allow_network no_sandbox nodes storage scheduler record "
        "only for strict save_as"
    )
    assert pytestconfig.getini("fault_scenarios") == []


def test_what_a_run_tells(lab):
    run = lab.run(lambda: 1 / 0, ranks=1, check=False)
    promised = [
        (run, "verdict findings warnings reasons refusal ranks waits scenario seconds seed dir to_json"),
        (run.findings[0], "code severity site library check message ranks culprits launch hint"),
        (run.ranks[0], "rank exit signal error values output launcher attempt"),
        (run.ranks[0].error, "type message traceback"),
        (run.waits()[0], "op rank ended seconds error"),
    ]
    assert [name for thing, names in promised for name in names.split() if not hasattr(thing, name)] == []
    assert set(run.to_json()) == words(
        "version scenario verdict seconds seed dir findings warnings checked faults ranks reasons"
    )
