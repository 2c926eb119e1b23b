"""The controller's desk, with workers whose messages the test sends."""

from types import SimpleNamespace

import pytest

from faultlab.plugin.desk import Desk

WAITS = object()


class Worker:
    def __init__(self, desk, host):
        self._desk, self._replies = desk, []
        self._worker = desk.admit(self._replies.append)
        self.send("hello", host)

    def send(self, *message):
        self._desk.handle(self._worker, message or None)
        return self.reply()

    def reply(self):
        return self._replies.pop() if self._replies else WAITS


def workers(hosts, dist="load"):
    desk = Desk(SimpleNamespace(getoption={"dist": dist}.get))
    return [Worker(desk, host) for host in hosts]


def test_the_workers_of_one_host_take_turns_until_the_ports_have_differed():
    first, second, third, elsewhere = workers("aaab")
    assert first.send("turn", "job") == elsewhere.send("turn", "job") == set()
    assert second.send("turn", "job") is third.send("turn", "job") is WAITS
    first.send("end_turn", "job", {"1"}, False)
    assert (second.reply(), third.reply()) == ({"1"}, WAITS)
    second.send("end_turn", "job", {"1", "2"}, True)
    assert third.reply() is first.send("turn", "job") is None


def test_a_worker_that_dies_loses_its_turn():
    first, second = workers("aa")
    first.send("turn", "job")
    second.send("turn", "another job")
    first.send()
    assert second.reply() == set()


def test_each_run_is_claimed_once_and_the_owner_waits_for_the_share():
    owner, spare = workers("ab")
    assert spare.send("join") is WAITS
    owner.send("invite", "test", "job", 2)
    assert spare.reply() == "test"
    assert spare.send("claim", "test", "x") is WAITS
    owner.send("offer", "test", ["x", "y"])
    assert spare.reply() is True
    assert spare.send("claim", "test", "only in its own plan") is False
    assert [owner.send("claim", "test", key) for key in "xy"] == [False, True]
    assert owner.send("collect", "test") is WAITS
    spare.send("deliver", "test", "its share", None)
    assert spare.send("join") is WAITS
    assert owner.reply() == ["its share"]
    assert owner.send("join") is spare.reply() is None


@pytest.mark.parametrize("ending", [(), ("withdraw", "test")], ids=["dies", "raises"])
def test_a_spare_worker_does_not_wait_for_an_owner_that_is_gone(ending):
    owner, spare = workers("ab")
    owner.send("invite", "test", "job", 2)
    spare.send("join")
    spare.send("claim", "test", "x")
    owner.send(*ending)
    assert spare.reply() is False


def test_a_question_has_as_many_workers_on_a_host_as_its_ports_and_the_memory_allow():
    owner, second, third = workers("aaa")
    owner.send("invite", "test", "job", 2)
    assert second.send("join") is third.send("join") is WAITS
    owner.send("turn", "job")
    owner.send("end_turn", "job", set(), True)
    assert (second.reply(), third.reply()) == ("test", WAITS)


def test_nothing_is_shared_if_each_worker_runs_every_test():
    owner, other = workers("ab", dist="each")
    owner.send("invite", "test", "job", 2)
    owner.send("offer", "test", ["x"])
    assert other.send("claim", "test", "x") is owner.send("claim", "test", "x") is True
    assert other.send("join") is WAITS
