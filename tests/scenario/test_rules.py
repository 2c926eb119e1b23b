"""Each mistake gives exactly one problem, and its nearest right form gives none."""

import pytest

FAULTS = [
    ("do: kil, rank: 0", "do: kill, rank: 0", "did you mean 'kill'"),
    ("rank: 0", "do: kill, rank: 0", "`do` is missing"),
    ("do: kill", "do: kill, rank: all", "has no rank"),
    ("do: kill, rank: [0, 3]", "do: kill, rank: [0, 2]", "rank 3 is out of range"),
    ("do: kill, rank: true", "do: kill, rank: '1'", "unknown rank 'true'"),
    ("do: kill, rank: []", "do: kill, rank: [1]", "must have 1 to"),
    ("do: kill, rank: 0,1", "do: kill, rank: [0,1]", "before the comma"),
    ("do: kill, rank:1", "do: kill, rank: 1", "space is missing"),
    ("do: kill, rank: 0, nth: 0", "do: kill, rank: 0, nth: 1", "the least is 1"),
    ("do: kill, rank: 0, at: allreduc", "do: kill, rank: 0, at: allreduce", "did you mean 'all_reduce'"),
    ("do: kill, rank: 0, at: isend", "do: kill, rank: 0, at: send", "did you mean 'send'"),
    ("do: kill, rank: 0, at: 'call:save'", "do: kill, rank: 0, at: call:a.save", "call:__main__.name"),
    ("do: kill, rank: 0, code: 2", "do: exit, rank: 0, code: 2", "does not apply to kill"),
    ("do: reset, rank: 0, duration: 1", "do: partition, rank: 0, duration: 1", "does not apply to reset"),
    ("do: delay, rank: 0", "do: delay, rank: 0, duration: 1", "needs `duration`"),
    ("do: delay, rank: 0, durtion: 1", "do: delay, rank: 0, duration: 1", "did you mean 'duration'"),
    ("do: delay, rank: 0, duration: soon", "do: delay, rank: 0, duration: 0", "not a duration"),
    ("do: abort, rank: 0", "do: abort, rank: 0, via: torch", "needs `via`"),
    ("do: latency, rank: 0", "do: latency, rank: 0, by: 5ms, jitter: 1ms", "needs `by`"),
    ("do: throttle, rank: 0", "do: throttle, rank: 0, rate: 1KB/s", "needs `rate`"),
    ("do: signal, rank: 0, signal: SIGTREM", "do: signal, rank: 0, signal: term", "did you mean 'SIGTERM'"),
    ("do: kill, rank: 0, key: a", "do: kill, rank: 0, key: a, at: store", "only to store points"),
    ("do: kill, rank: 0, key: a, at: stor", "do: kill, rank: 0, key: a, at: store", "unknown point"),
    (
        "do: kill, rank: 0, group: 0, at: step",
        "do: kill, rank: 0, group: 0, at: send",
        "only to communication",
    ),
    ("do: kill, rank: 0, group: 3, at: send", "do: kill, rank: 0, group: [2, 0], at: send", "out of range"),
    ("do: kill, rank: 0, bytes: 1", "do: kill, rank: 0, bytes: 1, at: 'write:*'", "only at a write: point"),
    ("do: kill, rank: 0, bytes: 1, at: file", "do: kill, rank: 0, at: file", "only at a write: point"),
    ("do: io_error, rank: 0, at: step", "do: io_error, rank: 0, at: 'read:*'", "needs a file operation"),
    ("do: io_error, rank: 0, at: file, when: after", "do: io_error, rank: 0, at: 'mkdir:*'", "only before"),
    ("do: kill, rank: 0, errno: EIO", "do: io_error, rank: 0, at: file, errno: eio", "only to io_error"),
    ("do: reset, rank: 0, peers: 3", "do: reset, rank: 0, peers: [2, store], bytes: 1KB", "out of range"),
    ("do: reset, rank: 0, peers: 0", "do: reset, rank: all, peers: 0", "no link to itself"),
    ("do: kill, rank: 0, at: step, when: blocked", "do: kill, rank: 0, at: step, when: during", "that waits"),
    ("do: kill, rank: 0, when: during", "do: kill, rank: 0, at: call:a.b, when: during", "that lasts"),
    ("do: timeout, rank: 0, at: step", "do: skip, rank: 0, at: step", "needs an operation"),
    ("do: skip, rank: 0, at: init", "do: timeout, rank: 0, at: init", "needs an operation"),
    ("do: skip, rank: 0, at: send, when: after", "do: skip, rank: 0, at: send, when: before", "only before"),
    ("do: timeout, rank: 0, at: store, later: 1", "do: timeout, rank: 0, at: store", "cannot fire later"),
    ("do: hang, rank: 0, target: tree", "do: freeze, rank: 0, target: tree", "only on self"),
    ("do: kill, rank: 0, target: etdc", "do: kill, rank: 0, target: etcd", "did you mean 'etcd'"),
    ("do: kill, rank: 0, target: launcher", "do: kill, rank: 0, target: store", "only `command`"),
    ("do: kill, launcher: 0", "do: kill, rank: 0", "there is no launcher 0"),
    ("do: kill, rank: 0, attempt: 2", "do: kill, rank: 0, attempt: 1", "starts each rank once"),
    ("do: kill, rank: 0, follows: frist", "do: kill, rank: 0, follows: first", "did you mean 'first'"),
    ("do: kill, rank: 0, id: a, follows: a", "do: kill, rank: 0, id: a, follows: first", "a -> a"),
    ("do: kill, rank: 0, id: first", "do: kill, rank: 0, id: second", "already 'first'"),
    (
        "do: kill, rank: 0, follows: first, nth: 2",
        "do: kill, rank: 0, follows: first, nth: 2, at: send",
        "add `at`",
    ),
    ("do: kill, rank: 0, follows: first, when: after", "do: kill, rank: 0, follows: first", "add `at`"),
    (
        "do: abort, rank: 0, via: torch, scope: work, at: recv, when: blocked",
        "do: abort, rank: 0, via: faultlab, scope: work, at: recv, when: blocked",
        "work needs",
    ),
]

KEYS = [
    ("version: 2", "version: 1", "upgrade faultlab"),
    ("rnaks: 4", "ranks: 4", "did you mean 'ranks'"),
    ("ranks: 1025", "ranks: 1024", "the limit is 1024"),
    ("ranks: 2.5", "ranks: 2.0", "whole number"),
    ("time_limit: 0", "time_limit: 1ms", "longer than zero"),
    ("backend: mpi", "backend: NCCL", "use one of gloo, nccl"),
    ("tags: [slow tests]", "tags: [slow-tests]", "pytest marker"),
    ("tags: skip", "tags: quick", "means something else to pytest"),
    ("env: [A=1]", "env: {A: 1}", "`name: value` pairs"),
    ("env: {A: }", "env: {A: ''}", "expected text"),
    ("unblocked_within: 1s", "expect: {unblocked_within: 1s}", "belongs under `expect`"),
    ("expect: {repeat: 2}", "repeat: 2", "belongs at the top"),
    ("values: {loss: loss}", "values: {loss: (loss)}", "has no group"),
    ("expect: {ranks: {all: {match: '('}}}", r"expect: {ranks: {all: {match: '\('}}}", "regular expression"),
    ("expect: {ranks: {survivor: {}}}", "expect: {ranks: {Survivors: {}}}", "did you mean 'survivors'"),
    ("ranks: 2\nexpect: {ranks: {2: {}}}", "expect: {ranks: {2: {}}}", "out of range"),
    ("expect: {ranks: {0: {exit: 256}}}", "expect: {ranks: {0: {exit: [255, non-zero]}}}", "limit is 255"),
    ("expect: {ignore: [leaks]}", "expect: {ignore: leak}", "did you mean 'leak'"),
    ("expect: {values: {a: {min: 2, max: 1}}}", "expect: {values: {a: {min: 1, max: 1}}}", "above max"),
    ("expect: {values: {a: {equals: }}}", "expect: {values: {a: {}}}", "compares with nothing"),
    ("expect: {store_ops: {key: a}}", "expect: {store_ops: {max: 0, by: launchers}}", "checks nothing"),
    ("known_bug: {fails: []}", "known_bug: {fails: hang}", "at least one item"),
    ("known_bug: {fails: hnag}", "known_bug: {fails: [hang], strict: no}", "did you mean 'hang'"),
    ("known_bug: {fails: hang}\nexpect: {ignore: hang}", "known_bug: {fails: hang}", "leaves this check out"),
    ("run: train.py\ncommand: sh", "command: sh", "in place of `run`"),
    ("run: trian.py", "run: train.py", "did you mean 'train.py'"),
    ("run: train.py:mian", "run: train.py:main", "did you mean 'main'"),
    ("run: train:mian", "run: train:main", "did you mean 'main'"),
    ("run: train.py:main -x", "run: train.py -x", "takes no arguments"),
    ("run: python train.py", "command: python ${here}/train.py", "leave out 'python'"),
    ("run: -m", "run: -m json.tool", "names no program"),
    ("run: -m no_such_module", "run: -m train", "there is no module"),
    ("run: train.py 'a", "run: train.py 'a'", "no closing quotation"),
    ("preload: no_such_module.a", "preload: [os.path]", "there is no module"),
    ("cwd: nowhere", "cwd: ${workdir}/nowhere", "there is no folder"),
    ("command: no-such-program", "command: [sh, sh]", "on PATH"),
    ("command: A=1 sh", "command: env A=1 sh", "set variables under `env`"),
    ("command: sh a && sh b", "command: sh -c 'a && b' '|'", "no shell to read &&"),
    ("command: [sh, train.py]", "command: [[sh, train.py]]\ncwd: .", "a whole command"),
    ("command: python train.py", "command: python train.py\ncwd: .", "write ${here}/train.py"),
    ("command: python ${here}/a.py", "command: python ${workdir}/a.py", "there is no file"),
    ("command: ${here}/train.py", "command: /bin/sh", "not executable"),
    ("services: {db: no-such-program}", "services: {db: sh}", "on PATH"),
    ("services: {store: sh}", "services: {kv: sh}", "built-in target"),
    (
        "command: sh\nfaults: {do: kill, launcher: 1}",
        "command: sh\nfaults: {do: kill, rank: 9}",
        "use 0 to 0",
    ),
    ("then: [{run: next.py}]", "then: [{run: '${workdir}/next.py'}]", "there is no file"),
    ("then: [{repeat: 2}]", "then: [{}]", "belongs at the top"),
    (
        "ranks: 4\nthen: [{ranks: 2, faults: [{do: kill, rank: 3}]}]",
        "ranks: 4\nthen: [{faults: [{do: kill, rank: 3}]}]",
        "then[0].faults[0].rank: rank 3 is out of range",
    ),
]


@pytest.mark.parametrize(("wrong", "right", "message"), FAULTS, ids=[row[0] for row in FAULTS])
def test_fault(one, problems, wrong, right, message):
    head = "run: train.py\nranks: 3\nservices: {etcd: sh}\nfaults:\n- {do: kill, rank: 1, id: first}\n"
    [problem] = problems(f"{head}- {{{wrong}}}")
    assert problem.startswith("6:")
    assert message in problem
    assert len(one(f"{head}- {{{right}}}").faults) == 2


@pytest.mark.parametrize(("wrong", "right", "message"), KEYS, ids=[row[0] for row in KEYS])
def test_key(one, problems, wrong, right, message):
    [problem] = problems(wrong)
    assert message in problem
    assert one(right).name == "case"


def test_every_problem_is_listed_at_once_with_its_place(problems, tmp_path):
    found = problems("""\
        run: trian.py
        time_limt: 5s
        faults:
          - {do: kil, rank: 7}
          - do: delay
            rank: 0
            duration: 2 parsecs
            key: a
        expect:
          ranks:
            5: {exit: 0}
        ---
        ranks: 1
        ranks: many
        """)
    assert [problem.split(": ")[:2] for problem in found] == [
        ["1:6", "run"],
        ["2:1", "time_limt"],
        ["4:10", "faults[0].do"],
        ["4:21", "faults[0].rank"],
        ["7:15", "faults[1].duration"],
        ["8:5", "faults[1].key"],
        ["11:5", "expect.ranks[5]"],
        ["14:1", "duplicate key 'ranks', first on line 13; merge or remove one"],
    ]


def test_a_wrong_world_size_does_not_put_ranks_out_of_range(problems):
    assert len(problems("run: train.py\nranks: four\nfaults: [{do: kill, rank: 3}]")) == 1
    assert len(problems("run: train.py\nrnaks: 4\nfaults: [{do: kill, rank: 3}]")) == 1


@pytest.mark.parametrize(
    "source", ["if True:\n  from a import b as go", "go = print", "from a import *", "def go(:"]
)
def test_a_function_may_be_bound_in_any_way(one, write, source):
    file = write(source, "other.py")
    assert one("run: other.py:go").function == (str(file), "go")
