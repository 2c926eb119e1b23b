"""Works out which processes' views of a group belong together."""

from __future__ import annotations

from faultlab.history.model import Group, Member


class Groups:
    """As in gloo, the members of a group share one prefix of one store.

    Restarts and a second init reuse both, so a view joins the latest group there only while its
    rank in it is free and some member of that group is still running.
    """

    def __init__(self) -> None:
        self.all: list[Group] = []
        self._latest: dict[tuple[str, str], Group] = {}

    def join(self, member: Member, *, name: str, store: str, prefix: str) -> Group:
        group = self._latest.get((store, prefix))
        if group is None or not _has_room(group, member):
            group = self._latest[store, prefix] = Group(name, store, prefix, member.size, member.ranks)
            self.all.append(group)
        group.members[member.index] = member
        return group


def _has_room(group: Group, newcomer: Member) -> bool:
    formed = len(group.members) >= group.size and all(member.ready for member in group.members.values())
    if formed or newcomer.index in group.members:
        return False
    restarted = newcomer.process.attempt > 1
    return any(not (restarted and member.process.exit) for member in group.members.values())
