import pytest

from faultlab.scenario import Fault, ScenarioError, build, dump, load, parse_fault
from faultlab.scenario.loader import find
from faultlab.scenario.placeholders import fill, port_names


def test_documents_and_matrix_make_cases(write):
    file = write("""\
        matrix: {n: [2, 3], how: [kill, hang]}
        run: train.py --size=${n}
        ranks: ${n}
        faults: [{do: '${how}', rank: 1}]
        ---
        name: other
        """)
    cases = load(file)
    assert [case.name for case in cases] == [
        *(f"case-1[n={n},how={how}]" for n in (2, 3) for how in ("kill", "hang")),
        "other",
    ]
    last = cases[3]
    assert (last.ranks, last.run[1], last.faults[0].do, last.matrix, last.source) == (
        3,
        "--size=3",
        "hang",
        {},
        file,
    )


def test_a_whole_placeholder_keeps_its_type(one):
    scenario = one("""\
        matrix:
          fault: [{do: kill, rank: [0, 1]}]
          args: [[--lr, 0.10]]
          text: [a b]
          victim: [1]
        run: train.py ${args} ${text}
        faults: ['${fault}']
        expect:
          ranks: {'${victim}': {exit: 3}}
          values: {a: {equals: '${victim}'}, b: {equals: 'v${victim}'}}
        """)
    assert scenario.faults == (Fault(do="kill", rank=[0, 1]),)
    assert scenario.run[1:] == ("--lr", "0.10", "a b")
    assert scenario.expect.ranks[1].exit == (3,)
    assert [value.equals for value in scenario.expect.values.values()] == [1, "v1"]


def test_matrix_values_that_look_alike_are_named_by_position(write):
    assert [case.name for case in load(write("matrix: {a: [1, '1']}"))] == ["case[a=#1]", "case[a=#2]"]


def test_a_problem_that_all_cases_share_is_listed_once(problems):
    found = problems("matrix: {n: [1, 2, 3]}\nranks: ${n}\nfaults: [{do: kil, rank: 1}]")
    assert [problem.split(": ")[1] for problem in found] == ["faults[0].do", "faults[0].rank"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run: train.py ${wrokdir}", "did you mean ${workdir}?"),
        ("ranks: ${n}", "define it in `matrix`"),
        ("command: sh -c 'echo ${LANG}'", "write $${"),
        ("run: train.py ${rank", "no closing brace"),
        ("command: sh ${rank}", "read RANK in the program"),
        ("name: a${port}", "only at run time"),
        ("matrix: {a: [[1]]}\nname: x${a}", "make it the whole value"),
        ("matrix: {rank: [1]}", "built in"),
        ("matrix: {a: []}", "no case"),
        ("matrix: [1]", "expected `name: [values]`"),
        ("name: a\n---\nname: a", "already 'a'"),
    ],
)
def test_refusals(problems, content, message):
    [problem] = problems(content)
    assert message in problem


def test_an_awkward_folder_stays_one_word(tmp_path, monkeypatch):
    here = tmp_path / 'l\'été\xa0 ${rank} "x"'
    here.mkdir()
    (here / "train.py").touch()
    (here / "a.yml").write_text("run: train.py ${here}/data\ncwd: .\nthen: {command: 'sh ${here}/train.py'}")
    monkeypatch.chdir(tmp_path)
    [scenario] = load(f"{here.name}/a.yml")
    words = [*scenario.run, scenario.cwd, scenario.launches()[1].command[0][1]]
    filled = [fill(word, workdir="/w", rank=0, port=len) for word in words]
    assert filled == [f"{here}/train.py", f"{here}/data", str(here), f"{here}/train.py"]


def test_run_time_placeholders(one):
    scenario = one("""\
        description: ${anything} $${here}
        run: train.py ${workdir}/${rank} ${port.db}:${port}:${port.db} $${HOME}$${port.no}
        """)
    words, ports = scenario.run[1:], {"": 1, "db": 2}
    assert scenario.description == "${anything} ${here}"
    assert port_names(words) == ["db", ""]
    filled = [fill(word, workdir="/w ${port}", rank=0, port=ports.__getitem__) for word in words]
    assert filled == ["/w ${port}/0", "2:1:2", "${HOME}${port.no}"]
    assert fill("${rank}", workdir="", rank=None, port=len) == "${rank}"


def test_keywords_give_what_a_file_gives(write, tmp_path):
    file = write("name: a\nmatrix: {n: [2, 3]}\nranks: ${n}\nrun: train.py\nfaults: [{do: kill, rank: 1}]")
    keys = {"name": "a", "matrix": {"n": range(2, 4)}, "ranks": "${n}", "faults": [Fault(do="kill", rank=1)]}
    assert build(keys | {"run": "train.py"}, here=tmp_path) == load(file)
    assert build(keys | {"run": tmp_path / "train.py"}, here=tmp_path.parent) == load(file)
    with pytest.raises(ScenarioError, match=r"^rnaks: unknown key 'rnaks'; did you mean 'ranks'\?$"):
        build({"rnaks": 2}, here=tmp_path)


def test_a_stored_scenario_opens_without_its_program(one, write, tmp_path):
    scenario = one("run: train.py:main")
    stored = write(dump(scenario), "stored.yaml")
    (tmp_path / "train.py").unlink()
    assert load(stored, check_files=False) == [scenario]


def test_parse_fault():
    assert parse_fault("{do: kill, rank: 1, at: step, nth: 3}") == Fault(do="kill", rank=1, at="step", nth=3)
    with pytest.raises(ScenarioError, match=r"^--fault:1:6: do: unknown action 'kil'"):
        parse_fault("{do: kil, rank: 1}")
    with pytest.raises(ScenarioError, match="is not one fault"):
        parse_fault("kill")


def test_find(tmp_path):
    for name in ["b.yaml", "a.yml", "a.py", "sub[1]/c.YAML", ".faultlab/scenario.yaml", "empty/x.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(*patterns):
        return [file.name for file in find(f"{tmp_path}/{pattern}" for pattern in patterns)]

    assert names("") == ["a.yml", "b.yaml", "c.YAML"]
    assert names("b.yaml", "*") == ["b.yaml", "a.yml", "c.YAML"]
    assert names("sub[1]", ".faultlab") == ["c.YAML", "scenario.yaml"]
    with pytest.raises(ScenarioError) as caught:
        names("b.ymal", "b.yaml", "empty", "z*")
    assert [problem.message for problem in caught.value.problems] == [
        "no scenario file matches; did you mean 'b.yaml'?",
        "this folder holds no .yaml or .yml file; check the path",
        "no scenario file matches; check the path",
    ]
