"""What travels between the controller and a host, with both sides in this process."""

from types import SimpleNamespace

import pytest

from faultlab.plugin import options, shipping
from faultlab.plugin.exchange import Exchange
from faultlab.search.examples import FOLDER as EXAMPLES


def config_in(root, **given):
    return SimpleNamespace(
        rootpath=root,
        invocation_params=SimpleNamespace(dir=root),
        option=SimpleNamespace(**given),
        getoption=given.get,
        getini=lambda name: [],
        stash=pytest.Stash(),
    )


class Session:
    """A controller in `home`, and one worker in `away`."""

    def __init__(self, tmp_path, **given):
        self.controller, worker = config_in(tmp_path / "home", **given), config_in(tmp_path / "away", **given)
        gateway = SimpleNamespace(id="gw0", spec=SimpleNamespace(popen=None, chdir="away"))
        worker.workerinput = {"testrunuid": "0123456789"}
        node = SimpleNamespace(gateway=gateway, workerinput=worker.workerinput)
        Exchange(self.controller).pytest_configure_node(node)
        self.host = shipping.Host(worker)
        self.home, self.away = map(options.out_folder, (self.controller, worker))

    def ship(self, *folders):
        shipping.unpack(packed := self.host.pack(map(str, folders)), self.controller)
        return packed


def write(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(name)


def entries(out):
    return {path.name for path in (out / EXAMPLES).glob("key/*")}


@pytest.mark.parametrize("option", ["fault_hunt", "fault_flakes"])
def test_examples_are_merged_both_ways(tmp_path, option):
    write(tmp_path / "home/.faultlab" / EXAMPLES / "key", "kept", "fixed")
    write(tmp_path / "away/.faultlab" / EXAMPLES / "key", "the host's own")
    session = Session(tmp_path, **{option: "1s"})
    assert entries(session.away) == {"kept", "fixed", "the host's own"}
    (session.away / EXAMPLES / "key/fixed").unlink()
    write(session.away / EXAMPLES / "key", "new")
    write(session.home / EXAMPLES / "key", "of another host")
    session.ship()
    assert entries(session.home) == {"kept", "new", "the host's own", "of another host"}


def test_an_example_that_another_host_has_deleted_does_not_come_back(tmp_path):
    write(tmp_path / "home/.faultlab" / EXAMPLES / "key", "fixed")
    session = Session(tmp_path, fault_hunt="1s")
    (session.home / EXAMPLES / "key/fixed").unlink()
    session.ship()
    Session(tmp_path, fault_hunt="1s").ship()
    assert entries(session.home) == entries(session.away) == set()


def test_a_host_that_cannot_store_the_examples_deletes_none(tmp_path):
    write(tmp_path / "home/.faultlab" / EXAMPLES / "key", "kept")
    write(tmp_path / "away/.faultlab", ".hypothesis")
    (session := Session(tmp_path, fault_hunt="1s")).ship()
    assert entries(session.home) == {"kept"}


def test_a_file_travels_once_and_its_path_is_known_beforehand(tmp_path):
    session = Session(tmp_path)
    write(folder := session.away / "job/0001", "first")
    texts = [f"see {folder}/first", "see .faultlab/job/0001/first"]
    (moved,) = set(session.host.moves.applied_to(texts))
    assert len(session.ship(folder)["files"]) == 1
    assert moved == f"see {next(session.home.rglob('first'))}"
    write(folder, "second")
    assert list(session.ship(folder)["files"]) == [b"job/0001/second"]
    untouched = f"{tmp_path}/away2/job.py and .faultlab/notes"
    assert session.host.moves.applied_to(untouched) == untouched


def test_a_name_that_leads_out_of_the_folder_is_ignored(tmp_path):
    write(tmp_path / "home", "precious")
    session = Session(tmp_path, fault_hunt="1s")
    stray = {"files": {b"../../../precious": b""}, "deleted": [b"../../../precious"]}
    shipping.unpack(session.host.pack([]) | stray, session.controller)
    assert (tmp_path / "home/precious").read_text() == "precious"
