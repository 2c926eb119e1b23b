"""Files as people write them, and files past the limits."""

import pytest

from faultlab.scenario import ScenarioError, limits, load

CLEAN = """\
name: café
run: train.py --steps 5
ranks: 4
env: {LR: '0.10', DEBUG: 'True', ID: '007'}
faults:
  - {do: signal, rank: 1, at: all_reduce, nth: 3, signal: SIGTERM, later: 2s}
  - {do: kill, rank: 1, at: all_reduce}
"""
ANCHORS = """\
name: café
run: train.py --steps 5
ranks: 4
env: {LR: 0.10, DEBUG: True, ID: 007}
faults:
  - &first {<<: &where {rank: 1, at: all_reduce, do: kill}, do: signal, nth: 3, later: 2s}
  - *where
"""
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "utf-16-le": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "anchors": ANCHORS,
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n---\n# nothing\n",
    "trailing-tabs": CLEAN.replace("\n", " \t\n"),
    "case": CLEAN.replace("kill", "KILL").replace("all_reduce", "AllReduce").replace("SIGTERM", "sigterm"),
    "numbers": CLEAN.replace("SIGTERM", "15").replace("2s", "2 s").replace("4", "'4'").replace("3", '"3"'),
    "empty-keys": CLEAN + "expect:\nthen:\nmatrix:\ntags: []\n",
    "continued-line": CLEAN.replace("train.py --steps 5", "|\n  train.py \\\n    --steps 5"),
    "words": CLEAN.replace("train.py --steps 5", "[train.py, --steps, 5]"),
}


@pytest.mark.parametrize("form", FORMS)
def test_same_as_a_clean_file(one, form):
    scenario = one(FORMS[form])
    assert scenario == one(CLEAN)
    assert scenario.env == {"LR": "0.10", "DEBUG": "True", "ID": "007"}


@pytest.mark.filterwarnings("error")
def test_an_anchor_serves_later_documents_and_may_be_given_again(write):
    cases = load(write("ranks: &n 3\n---\nranks: *n\n---\nseed: &n 5\nranks: *n"))
    assert [case.ranks for case in cases] == [3, 3, 5]


def test_json_escapes_and_the_str_tag(one):
    scenario = one('description: "\\ud83d\\ude00"\nexpect: {values: {a: {equals: [!!str 1, !!str null]}}}')
    assert (scenario.description, scenario.expect.values["a"].equals) == ("\U0001f600", ["1", "null"])


def test_empty_faults(one):
    assert one("run: train.py\nfaults:\n").faults == ()


def test_equals_keeps_its_yaml_type(one):
    expected = one("expect: {values: {a: {equals: [1, '1', 1.5, true, on, null, 010]}}}").expect.values["a"]
    assert repr(expected.equals) == "[1, '1', 1.5, True, 'on', None, 10]"


@pytest.mark.parametrize(
    ("content", "place", "cause"),
    [
        ("faults:\n\t- {do: kill}", "2:1", "a tab"),
        ("faults:\n\xa0\xa0- {do: kill}", "2:1", "no-break space"),
        ("name:\xa0a\nranks: 2", "1:6", "no-break space"),
        ("```yaml\nranks: 2\n```", "1:1", "Markdown code fence"),
        ("ranks: 2\nranks: 3", "2:1", "duplicate key 'ranks', first on line 1"),
        ("faults: [{do: kill, rank: ${r}}]", "1:27", "needs quotes around its value, as in '${r}'"),
        ("tags: [${r}]", "1:8", "needs quotes"),
        ("description: a: b", "1:15", "in quotes"),
        ('description: "\\d"', "1:16", "single quotes"),
        ("faults: [{do: kill\nranks: 2", "2:6", "close the bracket"),
        ("description: *.pt", "1:14", "quote text that starts with *"),
        ("a: &a [*a]", "1:8", "no anchor 'a' is complete"),
        ("name: &a x\nranks: *a", "2:8", "expected a whole number"),
        ("<<: 3", "1:5", "merges only"),
        ("[a]: 3", "1:1", "a key must be"),
        (b"ranks: 2\nname: caf\xe9", "2:10", "save the file as UTF-8"),
        (b"\xef\xbb\xbfname: caf\xe9", "1:10", "byte 0xe9 is not UTF-8 text"),
        ("name: a\x07", "1:8", "control character"),
        ('name: "\\UFFFFFFFF"', "1:5", "not valid YAML"),
        ('env: {A: "\\0"}', "1:10", "NUL"),
        ("# nothing", "1:1", "holds no scenario"),
        ("- run: train.py", "1:1", "`---` line between scenarios"),
    ],
)
def test_the_message_names_the_cause(problems, content, place, cause):
    [problem] = problems(content)
    assert problem.startswith(f"{place}: ")
    assert cause in problem


def test_a_python_tag_is_refused_and_not_run(problems, tmp_path):
    [problem] = problems(f"name: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert "is not read" in problem
    assert not (tmp_path / "made").exists()


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(ScenarioError, match=r"gone\.yaml: cannot be read: No such file"):
        load(tmp_path / "gone.yaml")


TEN = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"
PAST_LIMITS = {
    "file is too large": "#" * (limits.FILE_BYTES + 1),
    "nested too deeply": "a: " + "[" * 50_000,
    "too many values": "a0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
    "too many combinations": "matrix:\n" + "".join(f"  a{n}: {TEN}\n" for n in range(30)),
    "cases are too large": f"matrix: {{a: {'x' * 50_000}}}\ndescription: {'${a}' * 1000}",
    "too many items": "faults: [&a {do: kill, rank: 0}" + ", *a" * limits.FAULTS + "]",
    "command is too long": "run: train.py " + "x" * limits.COMMAND_CHARACTERS,
}


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_past_a_limit(problems, message):
    [problem] = problems(PAST_LIMITS[message])
    assert message in problem
    assert "the limit is" in problem


@pytest.mark.parametrize(
    ("step", "message"),
    [("[*a{n}]", "nested too deeply"), ("{{<<: [*a{n}, *a{n}, *a{n}]}}", "too many values")],
)
def test_aliases_and_merges_count_as_what_they_stand_for(problems, step, message):
    lines = [f"a{n + 1}: &a{n + 1} {step.format(n=n)}" for n in range(40)]
    [problem] = problems("\n".join(["a0: &a0 {x: y}", *lines]))
    assert message in problem


def test_a_flood_of_problems_is_cut_short(write):
    with pytest.raises(ScenarioError) as caught:
        load(write("".join(f"key{number}: 1\n" for number in range(60))))
    assert str(caught.value).splitlines()[limits.PROBLEMS_SHOWN :] == ["... and 10 more"]
