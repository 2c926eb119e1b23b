"""The `sandbox` key: what it accepts, what it means, and what it says of bad input."""

import pytest

from faultlab.scenario import Sandbox, SandboxFlags, Scenario, ScenarioError, dump, load, protected


def loaded(folder, text):
    (folder / "case.yaml").write_text(f"command: prog\n{text}\n")
    (scenario,) = load(folder / "case.yaml", check_files=False)
    return scenario


@pytest.mark.parametrize(
    ("text", "setting", "confinement"),
    [
        ("", None, None),
        ("sandbox: false", False, None),
        ("sandbox: true", Sandbox(), Sandbox()),
        ("sandbox: {}", Sandbox(), Sandbox()),
        ("sandbox: {network: ALL}", Sandbox(network=["all"]), Sandbox(network=["all"])),
    ],
)
def test_off_differs_from_unset_and_survives_copying_and_storing(tmp_path, text, setting, confinement):
    scenario = loaded(tmp_path, text).replace(seed=1)
    assert (scenario.sandbox, scenario.confinement) == (setting, confinement)
    (tmp_path / "stored.yaml").write_text(dump(scenario))
    assert load(tmp_path / "stored.yaml", check_files=False) == [scenario]


def test_paths_become_absolute_and_literal(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    scenario = loaded(tmp_path, "sandbox: {write: [out, ~/logs, '${here}/a b', '/x/$${y}']}")
    assert scenario.confinement.write == (
        f"{tmp_path}/out",
        "/home/someone/logs",
        f"{tmp_path}/a b",
        "/x/${y}",
    )
    (tmp_path / "stored.yaml").write_text(dump(scenario))
    assert load(tmp_path / "stored.yaml", check_files=False) == [scenario]
    monkeypatch.chdir(tmp_path)
    assert Scenario(sandbox={"write": "out"}).confinement.write == (f"{tmp_path}/out",)


def test_addresses_are_kept_as_written():
    addresses = ("db", "db.example:5432", "127.0.0.1:80", "[::1]", "[::1]:8080", "all")
    assert Scenario(sandbox={"network": addresses}).confinement.network == addresses


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sandbox: strict", "expected true, false or {write:"),
        ("sandbox: {writes: out}", "did you mean 'write'?"),
        ("sandbox: {write: ['']}", "the path is empty"),
        ("sandbox: {write: ['${workdir}/x']}", "known only at run time"),
        ("sandbox: {write: ~no-such-user/x}", "unknown user's home"),
        ("sandbox: {network: ['https://db.example/x']}", "is a URL"),
        ("sandbox: {network: ['db:70000']}", "use 1 to 65535"),
        ("sandbox: {network: ['::1']}", "[IPV6]"),
        ("sandbox: {network: ['[db]']}", "not a valid host name"),
        ("sandbox: {network: [127.0.0.300]}", "not a valid host name"),
        ("sandbox: {network: [8080]}", "localhost:8080"),
        ("sandbox: {network: false}", "names no host"),
        ("then: [{sandbox: true}]", "belongs at the top"),
        ("copy_exclude: out", "has no copy"),
    ],
)
def test_bad_input_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(ScenarioError) as error:
        loaded(tmp_path, text)
    (problem,) = error.value.problems
    assert (problem.file.name, problem.line) == ("case.yaml", 2)
    assert message in problem.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cwd: .", False),
        ("cwd: .\ncopy_cwd: true\nsandbox: false", True),
        ("cwd: .\nsandbox: true\ncopy_cwd: false\ncopy_exclude: out", True),
        ("sandbox: true", False),
        ("cwd: ${workdir}/sub\nsandbox: true", False),
    ],
)
def test_which_runs_have_a_private_copy(tmp_path, text, expected):
    assert loaded(tmp_path, text).has_private_copy is expected


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("", SandboxFlags(), None),
        ("sandbox: false", SandboxFlags(network=("db",)), Sandbox(network=["db"])),
        ("sandbox: {write: /a}", SandboxFlags(write=("/b", "/a")), Sandbox(write=["/a", "/b"])),
        ("sandbox: {write: /a}", SandboxFlags(write=("/b",), off=True), False),
    ],
)
def test_flags_add_to_a_files_exceptions_or_turn_the_sandbox_off(tmp_path, text, flags, expected):
    assert flags.apply(loaded(tmp_path, text)).sandbox == expected


def test_turning_the_sandbox_off_keeps_the_private_copy(tmp_path):
    scenario = loaded(tmp_path, "cwd: .\nsandbox: true\ncopy_exclude: out")
    assert SandboxFlags(off=True).apply(scenario).has_private_copy


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", Sandbox()), ("sandbox: false", False), ("sandbox: {write: /a}", Sandbox(write=["/a"]))],
)
def test_a_search_has_a_private_copy_and_by_default_the_sandbox(tmp_path, text, expected):
    scenario = protected(loaded(tmp_path, f"cwd: .\n{text}"))
    assert (scenario.sandbox, scenario.copy_cwd) == (expected, True)
