from tests.history.builder import TIMED_OUT, Story


def members(story):
    return [sorted(member.process.id for member in group.members.values()) for group in story.launch().groups]


def begin(story, p, ps, number, **fields):
    call = story.call(p, "init")
    story.join(call, number, ps, prefix="0/", **fields)
    return story.wait(call)


def test_views_under_one_prefix_of_one_store_are_one_group():
    story = Story(3)
    pair = story.new_group([0, 2])
    story.collective(group=pair)
    assert members(story) == [[0, 1, 2], [0, 2]]
    launch = story.launch()
    assert launch.calls[-1].group is launch.groups[1]
    assert launch.groups[1].members[1].process.rank == 2


def test_replica_groups_on_their_own_stores_stay_apart():
    story = Story(0)
    for launcher in (0, 1):
        story.init([story.rank(rank, 2, launcher=launcher) for rank in (0, 1)], store=str(launcher))
    assert members(story) == [[0, 1], [2, 3]]


def test_a_restart_does_not_take_the_free_seat_of_a_dead_group():
    story = Story(init=False)
    begin(story, 0, story.world, 0)
    story.exit(0, 1)
    story.exit(1, signal="SIGKILL")
    again = [story.rank(rank, 2, attempt=2) for rank in (0, 1)]
    for p in reversed(again):
        begin(story, p, again, 1)
    assert members(story) == [[0], again]


def test_a_late_rank_meets_its_peers_second_try():
    story = Story(init=False)
    story.finish(begin(story, 0, story.world, 0), error=TIMED_OUT)
    begin(story, 0, story.world, 1)
    begin(story, 1, story.world, 0)
    assert members(story) == [[0], [0, 1]]


def test_a_node_that_joins_an_elastic_job_belongs_to_the_next_group():
    story = Story()
    story.exit(0, signal="SIGTERM")
    story.exit(1, signal="SIGTERM")
    grown = [story.rank(0, 3, attempt=2), story.rank(1, 3, attempt=2), story.rank(2, 3, launcher=1)]
    for p in reversed(grown):
        begin(story, p, grown, 1)
    assert members(story) == [[0, 1], grown]
