"""Which values count as secret, and how they are kept out of stored scenarios. All values are made up."""

import html
import json
import os
import sys
from urllib.parse import quote

import pytest

from faultlab.scenario import Scenario, ScenarioError, build, load
from faultlab.scenario.masking import dump_masked, masked, secrets_of
from faultlab.scenario.placeholders import fill
from faultlab.scenario.secrets import Found, Secrets

KEY = "madeup-7Qx9-value"


@pytest.fixture(autouse=True)
def _no_secrets_of_the_machine(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(sys, "argv", ["pytest"])


def replayed(scenario, folder):
    """Store the scenario, set the variables that it asks for, and return the words that a replay starts."""
    (folder / "case.yaml").write_text(dump_masked(scenario))
    os.environ.update({secret.variable: secret.value for secret in secrets_of(scenario)})
    return started(load(folder / "case.yaml", check_files=False)[0])


def started(scenario):
    commands = (words for launch in scenario.launches() for words in launch.program_words())
    return [[fill(word, workdir="/w", rank=0, port=len) for word in words] for words in commands]


@pytest.mark.parametrize("value", [KEY, "4711"])
@pytest.mark.parametrize(
    ("keys", "variable"),
    [
        ({"command": "prog --api-key=@@"}, "API_KEY"),
        ({"command": "prog --api-key @@ --steps 3"}, "API_KEY"),
        ({"run": "train.py --hf_token @@"}, "HF_TOKEN"),
        ({"command": "prog +wandb.api_key=@@"}, "WANDB_API_KEY"),
        ({"command": "env PGPASSWORD=@@ prog"}, "PGPASSWORD"),
        ({"command": "bash -c 'HF_TOKEN=@@ prog; echo $${HOME}'"}, "HF_TOKEN"),
        ({"command": "bash -lc 'prog --clientSecret \"@@\" && true'"}, "CLIENT_SECRET"),
        ({"command": "prog --db postgres://me:@@@db.example/x"}, "URL_PASSWORD"),
        ({"command": "prog --url https://db.example/x?api_key=@@&page=2"}, "API_KEY"),
        ({"command": """prog --config '{"password": "@@"}'"""}, "PASSWORD"),
        ({"command": "prog", "env": {"AWS_SECRET_ACCESS_KEY": "@@"}}, "AWS_SECRET_ACCESS_KEY"),
        ({"command": "prog", "env": {"ARGS": "-v --token @@"}}, "TOKEN"),
        ({"command": "prog", "services": {"db": "db --password @@"}}, "PASSWORD"),
        ({"command": "prog", "expect": {"resumes": {"args": "--token @@"}}}, "TOKEN"),
        ({"command": "prog", "expect": {"resumes": {"env": {"MY_TOKEN": "@@"}}}}, "MY_TOKEN"),
        ({"command": "prog", "then": [{"command": "prog --secret=@@"}]}, "SECRET"),
    ],
)
def test_a_stored_scenario_takes_a_secret_from_the_environment(tmp_path, keys, variable, value):
    scenario = Scenario(**json.loads(json.dumps(keys).replace("@@", value)))
    text = dump_masked(scenario)
    assert value not in text
    assert text.startswith(f"# To run this, set these environment variables: {variable}\n")
    assert replayed(scenario, tmp_path) == started(scenario)


@pytest.mark.parametrize(
    "words",
    [
        "--max-tokens 512 --tokenizer gpt2 --key-dim 64 --key input_ids --sort-key length",
        "--eos-token endoftext --pad_token=pad --ms-per-token 25 --my-token '<|im_end|>'",
        "TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PWD=/somewhere",
        "--token-file token.txt --api-key-name main --forward-pass fused --no-password data",
        "--use_auth_token True --use-token train.py --hf-token --steps 3 --private-key /",
        "-c 'prog --api-key=$KEY --token \"$${TOKEN}\"' ssh://git@db.example:22/x",
    ],
    ids=["keys", "special tokens", "variables", "names", "switches", "shell"],
)
def test_other_arguments_stay(words):
    scenario = Scenario(command=f"prog {words}")
    assert list(secrets_of(scenario)) == []
    assert "env." not in dump_masked(scenario)


def test_a_variable_that_holds_the_value_is_used_and_one_that_holds_another_is_not(tmp_path):
    os.environ.update(MY_TOKEN=KEY, PASSWORD="another-madeup-value")
    scenario = Scenario(command=f"prog --header X:{KEY} --password first --password second")
    assert "X:${env.MY_TOKEN} --password ${env.PASSWORD_2} --password ${env.PASSWORD_3}" in dump_masked(
        scenario
    )
    assert replayed(scenario, tmp_path) == started(scenario)


def test_a_value_with_quotes_and_placeholder_marks_comes_back_as_it_was(tmp_path):
    scenario = Scenario(command=[["prog", "--password=a'b\"c $${rank} \\1 <d>"]])
    assert "<d>" not in dump_masked(scenario)
    assert replayed(scenario, tmp_path) == started(scenario)


def test_a_secret_is_masked_however_it_is_escaped():
    value = "made'up\" <é>&\\ value"
    secrets = Secrets([Found("--token", value)])
    forms = [value, json.dumps(value)[1:-1], repr(value)[1:-1], html.escape(value), quote(value, safe="")]
    assert {secrets.mask(form) for form in forms} == {"MASKED_TOKEN"}


def test_each_line_of_a_key_is_masked():
    secrets = Secrets([Found("PRIVATE_KEY", f"{KEY}-1\n{KEY}-2\n")])
    assert secrets.mask(f"[rank0] {KEY}-2") == "[rank0] MASKED_PRIVATE_KEY"


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("12", "step 12, loss 0.12, password=12", "step 12, loss 0.12, password=*"),
        ("12", "Namespace(password='12', lr=12) password=123", "Namespace(password='*', lr=12) password=123"),
        ("test", "test passed {'password': 'test'}", "test passed {'password': '*'}"),
        ("hunter2", "got hunter2, not hunter22", "got *, not hunter22"),
        ("password", "--password=password", "--password=*"),
    ],
)
def test_a_value_that_may_occur_by_chance_is_masked_sparingly(value, text, expected):
    assert Secrets([Found("--password", value)]).mask(text) == expected.replace("*", "MASKED_PASSWORD")


def test_a_value_that_is_part_of_the_jobs_path_stays_in_paths():
    text = dump_masked(Scenario(run=f"/{KEY}/train.py --password {KEY}", cwd=f"/{KEY}"))
    assert f"/{KEY}/train.py --password ${{env.PASSWORD}}" in text


def test_names_and_expectations_are_masked_while_the_job_keeps_the_value():
    expect = {"ranks": {"all": {"output": f"got {KEY}"}}, "values": {"key": {"equals": [KEY]}}}
    scenario = masked(Scenario(name=f"job[{KEY}]", command=f"prog --token {KEY}", expect=expect))
    assert (scenario.name, scenario.command) == ("job[MASKED_TOKEN]", (("prog", "--token", KEY),))
    assert scenario.expect.ranks["all"].output == "got MASKED_TOKEN"
    assert scenario.expect.values["key"].equals == ["MASKED_TOKEN"]


def test_an_unset_variable_stops_a_run_but_not_the_reading_of_a_stored_one(tmp_path):
    (path := tmp_path / "case.yaml").write_text("name: x\ncommand: true --token ${env.MY_TOKEN}\n")
    assert load(path, check_files=False)[0].command == (("true", "--token", "${env.MY_TOKEN}"),)
    with pytest.raises(ScenarioError, match=r"case.yaml:2:.*variable MY_TOKEN, which is not set"):
        load(path)
    os.environ["MY_TOKEN"] = KEY
    assert started(load(path)[0]) == [["true", "--token", KEY]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": f"true --token {KEY} 'open"}, "cannot split 'true --token MASKED_TOKEN"),
        ({"command": "true", "cwd": "${env.HOME}"}, "can stand only in a command"),
    ],
)
def test_bad_input(tmp_path, keys, message):
    with pytest.raises(ScenarioError, match=message.replace("'", ".")):
        build(keys, here=tmp_path)
