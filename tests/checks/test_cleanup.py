from tests.checks.judging import KILL, judged, only, passes, why_invalid
from tests.history.builder import Story, site

ALIVE = {
    "threads": ["gloo_tcp_loop", "pt_gloo_runloop", "pt_gloo_runloop"],
    "sockets": 2,
    "stores": ["FileStore /s"],
}


def left(how, **fields):
    story = Story()
    for rank in story.world:
        story.leave(rank, how, **fields)
        story.exit(rank)
    return story


def test_a_forced_exit_says_what_is_alive():
    finding = only(judged(left("forced", via="os._exit(0)", site=site(40), **ALIVE)), "cleanup")
    assert finding.message == (
        "ranks 0, 1 left by os._exit(0) at train.py:40 with a process group "
        "(threads gloo_tcp_loop, 2 x pt_gloo_runloop; 2 sockets) and FileStore /s still alive"
    )
    assert finding.culprits == (0, 1)
    assert "faultlab.recovery.forced_exit" in finding.hint


def test_a_forced_exit_after_cleaning_up_passes():
    assert passes(judged(left("forced", via="os._exit(0)")))


def test_ordinary_exits_count_only_when_asked():
    story = left("ordinary", **ALIVE)
    assert passes(judged(story))
    assert only(judged(story, cleanup="always"), "cleanup").culprits == (0, 1)


def test_a_pinned_group_names_its_holder():
    story = Story()
    story.finish(story.block(0, "destroy"))
    story.leave(0, "forced", via="os._exit(0)", holders=["a DDP module"], **ALIVE)
    story.exit(0)
    finding = only(judged(story), "cleanup")
    assert finding.detail == ("held by a DDP module",)
    assert finding.hint.startswith("destroy_process_group() was called")


def test_always_needs_a_rank_that_was_seen_to_leave():
    story = Story()
    for rank in story.world:
        story.fault(0, rank, at="all_reduce")
        story.exit(rank, signal="SIGKILL")
    assert "nothing to check" in why_invalid(judged(story, KILL | {"rank": "all"}, cleanup="always"))


def test_an_injected_exit_that_could_not_clean_up_is_invalid():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.leave(1, "injected", remained=["thread gloo_tcp_loop"], **ALIVE)
    story.exit(1, 1)
    assert "there remained thread gloo_tcp_loop" in why_invalid(judged(story, KILL | {"do": "exit"}))


def test_destroying_a_subgroup_is_not_taken_for_a_pinned_group():
    story = Story()
    story.finish(story.block(0, "destroy", group=story.new_group([0, 1])))
    story.leave(0, holders=["torch's registry"], **ALIVE)
    story.exit(0)
    assert "Call destroy_process_group() before" in only(judged(story, cleanup="always"), "cleanup").hint
