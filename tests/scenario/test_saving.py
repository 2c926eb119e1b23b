"""`--save-as` writes a job into a file, and destroys nothing that the file held."""

import pytest

from faultlab.scenario import ScenarioError, build, load
from faultlab.scenario.saving import save

BY_HAND = """\
# Our audit.
name: nightly
command: >
  python train.py
  --steps 8

cwd: .   # the checkout
env: {LR: 0.10}
audit:
    saves: 2  # enough
    accept:
        # See the wiki.
        - {code: samples, reason: we shuffle anew}
    # More to come.
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def save_into(text, name="faultlab.yaml", **keys):
        file = tmp_path / name
        if text is not None:
            file.write_bytes(text.encode())
        job = {"name": "train", "cwd": ".", "command": "python train.py --steps 8"} | keys
        scenario = save(build(job, here=tmp_path), file)
        assert load(file, check_files=False)[0].audit == scenario.audit
        return file.read_bytes().decode()

    return save_into


def test_a_new_file_has_relative_paths_and_no_secret(saved, tmp_path):
    (tmp_path / "ci").mkdir()
    text = saved(None, "ci/a.yaml", command=f"python {tmp_path}/train.py --api-key 0123456789abcdef")
    assert text == "name: train\ncommand: 'python ${here}/../train.py --api-key ${env.API_KEY}'\ncwd: '..'\n"


def test_the_same_job_changes_nothing(saved):
    assert saved(BY_HAND, audit={"saves": 2}) == BY_HAND


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_what_changes_is_touched_and_the_old_value_stays_as_a_comment(saved, line_end):
    keys = {"command": "python train.py", "seed": 1, "audit": {"saves": 5, "strict": True}}
    expected = (
        BY_HAND.replace("command: >\n  python", "# command: >\n#   python")
        .replace("  --steps 8\n\n", "#   --steps 8\n# \ncommand: python train.py\n")
        .replace("saves: 2  # enough\n", "# saves: 2  # enough\n    saves: 5\n")
        .replace("    # More", "    strict: true\nseed: 1\n    # More")
    )
    assert saved(BY_HAND.replace("\n", line_end), **keys) == expected.replace("\n", line_end)


def test_accepted_findings_survive_in_an_audit_on_one_line(saved, tmp_path):
    saved("run: train.py\naudit: {accept: [{code: samples, reason: why}]}", audit={"saves": 5})
    (scenario,) = load(tmp_path / "faultlab.yaml")
    assert (scenario.run, scenario.audit.saves, scenario.audit.accept[0].reason) == (None, 5, "why")


def test_a_file_with_only_a_comment_keeps_it(saved):
    assert saved("# To do.").startswith("# To do.\nname: train\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.py", "x = 1\n", "ends in .yaml"),
        ("config.yaml", "model: {layers: 2}\n", "not a valid scenario"),
        ("a.yaml", "run: train.py\n---\nrun: train.py\n", "several scenarios"),
        ("a.yaml", "run: train.py ${n}\nmatrix: {n: [1]}\n", "has a matrix"),
        ("a.yaml", "{run: train.py}\n", "written within"),
        ("a.yaml", "command: &c python train.py\nservices: {other: *c}\n", "without changing others"),
    ],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(saved, tmp_path, name, text, message):
    with pytest.raises(ScenarioError, match=message):
        saved(text, name)
    assert (tmp_path / name).read_text() == text


def test_a_link_and_the_permissions_stay(saved, tmp_path):
    (tmp_path / "real.yaml").touch(0o640)
    (tmp_path / "faultlab.yaml").symlink_to("real.yaml")
    saved(BY_HAND, seed=1)
    assert "seed: 1" in (tmp_path / "real.yaml").read_text()
    assert (tmp_path / "real.yaml").stat().st_mode & 0o777 == 0o640
