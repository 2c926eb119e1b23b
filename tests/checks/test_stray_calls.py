"""Which call a mismatch blames, and when it blames none."""

import pytest

from tests.checks.judging import judged, only
from tests.history.builder import Story

FORWARD, BACKWARD, PREVIEW, SAVE = 20, 21, 30, 40
BUFFERS = {"by": "ddp-buffers", "root": 0}


def trained(ranks=2):
    story = Story(ranks)
    story.collective("broadcast", line=FORWARD, **BUFFERS)
    story.collective(line=BACKWARD, native=True, by="backward")
    return story


def clash(story, first, rest):
    """Rank 0 blocks in the call `first`, and all others in `rest`. Each is an operation with its fields."""
    for p in story.world:
        op, fields = rest if p else first
        story.block(p, op, **fields)
    story.stuck()
    return only(judged(story), "mismatch")


def verdict(finding):
    return finding.code, finding.site and finding.site.line


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_forward_on_one_rank_is_named_as_ddps_buffer_sync(ranks):
    finding = clash(trained(ranks), ("broadcast", {"line": PREVIEW, **BUFFERS}), ("barrier", {"line": SAVE}))
    assert (verdict(finding), finding.culprits) == (("collective-on-some-ranks", PREVIEW), (0,))
    assert "broadcast at train.py:30 (DDP's buffer sync in forward)" in finding.message
    assert "`model.module`" in finding.hint


def test_a_forward_on_rank_0_alone_is_blamed_while_its_peers_train_on():
    gradients = "all_reduce", {"line": BACKWARD, "native": True, "by": "backward"}
    finding = clash(trained(), ("broadcast", {"line": PREVIEW, **BUFFERS}), gradients)
    assert verdict(finding) == ("collective-on-some-ranks", PREVIEW)
    assert "equally many batches" in finding.hint


def test_a_barrier_on_one_rank_is_blamed_and_not_the_constructor_that_meets_it():
    finding = clash(Story(), ("barrier", {"line": 10}), ("all_gather", {"line": 12, "by": "ddp-init"}))
    assert verdict(finding) == ("collective-on-some-ranks", 10)
    assert "DDP" not in finding.hint


@pytest.mark.parametrize("first", [("barrier", {}), ("broadcast", BUFFERS)], ids=["plain", "wrapper"])
def test_a_rank_that_may_have_run_out_of_batches_gets_no_line(first):
    op, fields = first
    gradients = "all_reduce", {"line": BACKWARD, "native": True, "by": "backward"}
    finding = clash(trained(), gradients, (op, {"line": PREVIEW, **fields}))
    assert (verdict(finding), finding.culprits) == (("mismatch", None), ())
    assert "batches" in finding.hint


def test_a_call_that_paired_with_another_by_chance_is_found_before_the_clash():
    story, gather = Story(), {"by": "fsdp-forward"}
    story.collective("all_gather", line=FORWARD, **gather)
    story.collective("reduce_scatter", line=BACKWARD, by="backward")
    for p in story.world:
        story.call(p, "step", line=BACKWARD + 1)
    story.finish(*(story.block(p, "all_gather", line=FORWARD if p else PREVIEW, **gather) for p in (0, 1)))
    story.collective("all_gather", line=FORWARD, **gather)  # The ranks are in different layers.
    finding = clash(
        story, ("all_gather", {"line": FORWARD, **gather}), ("reduce_scatter", {"line": BACKWARD})
    )
    assert verdict(finding) == ("collective-on-some-ranks", PREVIEW)
    assert finding.message.startswith(
        "rank 0 issued all_gather at train.py:30 (part of FSDP's forward), which"
    )


def test_two_branches_that_are_meant_to_meet_are_not_stray():
    finding = clash(Story(), ("broadcast", {"line": 10, "shapes": [[2]]}), ("broadcast", {"line": 12}))
    assert (verdict(finding), finding.hint) == (("mismatch", None), None)


def test_a_reduction_that_one_rank_adds_is_stray_although_the_next_collective_is_one_too():
    story = Story()
    for rank in story.world:
        story.call(rank, "step", line=8)
    loss = {"line": 10, "dtype": "float32", "reduce": "SUM"}
    flag = {"line": 12, "dtype": "int64", "reduce": "MAX"}
    assert verdict(clash(story, ("all_reduce", loss), ("all_reduce", flag))) == (
        "collective-on-some-ranks",
        10,
    )


@pytest.mark.parametrize("peer", ["finishes", "crashes", "waits in another group"])
def test_a_wrappers_call_that_no_peer_answers(peer):
    story = trained()
    other = story.new_group([0, 1])
    wait = story.block(0, "all_gather", line=PREVIEW, by="fsdp-state-dict")
    if peer == "waits in another group":
        story.block(1, "barrier", group=other, line=SAVE)
        story.stuck()
    else:
        story.exit(1) if peer == "finishes" else story.crash(1)
        story.fail(wait)
    first = judged(story).findings[0]
    if peer == "crashes":
        assert (first.check, first.culprits) == ("outcome", (1,))
    else:
        assert verdict(first) == ("collective-on-some-ranks", PREVIEW)
        assert "Call it on every rank" in first.hint


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_collective_in_a_handler_is_blamed_even_if_most_ranks_make_it(ranks):
    gradients = "all_reduce", {"line": BACKWARD, "native": True}
    finding = clash(trained(ranks), gradients, ("barrier", {"line": 8, "handler": "SIGTERM"}))
    assert (verdict(finding), finding.culprits) == (("collective-in-handler", 8), tuple(range(1, ranks)))
    assert "only set a flag" in finding.hint


def test_a_job_that_joins_is_not_told_to_join():
    story = trained()
    story.collective(line=FORWARD, by="join")
    finding = clash(story, ("barrier", {"line": SAVE}), ("all_reduce", {"line": BACKWARD, "native": True}))
    assert "train inside" not in finding.hint
