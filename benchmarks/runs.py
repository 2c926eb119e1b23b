"""What a run costs: 4 ranks do 5 all_reduce, and one is killed. Contenders take turns, so noise hits all."""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median

import faultlab
from benchmarks.table import Row, finish

HERE = Path(__file__).parent
ENV = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
KEYS = {"ranks": 4, "faults": [{"do": "kill", "rank": 1, "at": "all_reduce", "nth": 3}]}


def python(*words: str, cwd: Path | str = HERE.parent, check: bool = True, **env: str) -> tuple[float, str]:
    started = time.perf_counter()
    command = [sys.executable, *words]
    done = subprocess.run(command, cwd=cwd, env=ENV | env, capture_output=True, text=True, check=check)
    return time.perf_counter() - started, done.stdout if check else done.stderr


def timed(program: str, out: str) -> float:
    started = time.perf_counter()
    faultlab.run(run=[str(HERE / program)], out=out, **KEYS)
    return time.perf_counter() - started


def function_rows(out: str) -> list[Row]:
    timed("workload.py:reduce_five_times", out)
    ours, bare = [], []
    for _ in range(6):
        ours += [timed("workload.py:reduce_five_times", out) for _ in range(15)]
        bare += json.loads(python("-m", "benchmarks.bare_forks", "15")[1])
    ours_s, bare_s = median(ours), median(bare)
    theirs_s = median(float(python("-m", "benchmarks.pytorch_test_case")[1].split()[-1]) for _ in range(3))
    against_bare = f"{ours_s:.3f} s against {bare_s:.3f} s: {ours_s / bare_s:.2f} times"
    against_theirs = f"{ours_s:.3f} s against {theirs_s:.1f} s: {theirs_s / ours_s:.0f} times faster"
    return [
        Row("a function, against bare forks", against_bare, "at most 1.5", ours_s <= 1.5 * bare_s),
        Row(
            "a function, against `MultiProcessTestCase`",
            against_theirs,
            "at least 60",
            theirs_s >= 60 * ours_s,
        ),
    ]


def script_row(out: str) -> Row:
    ours, theirs = [], []
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    for _ in range(3):
        ours += [timed("workload.py", out) for _ in range(3)]
        seconds, errors = python(*torchrun, str(HERE / "workload.py"), check=False, KILLS_ITSELF="1")
        assert "SIGKILL" in errors, errors
        theirs.append(seconds)
    ratio = median(theirs) / median(ours)
    measured = f"{median(ours):.2f} s against {median(theirs):.1f} s: {ratio:.1f} times faster"
    return Row("a script with real shutdown, against torchrun", measured, "at least 4", ratio >= 4)


def batches_us(out: str) -> dict[str, list[list[float]]]:
    """By kind of call: the microseconds for one in each batch, observed and plain."""
    words = [str(HERE / "operation.py"), f"{out}/turns"]
    times: dict[str, list[list[float]]] = {"blocking": [[], []], "async": [[], []]}
    with ThreadPoolExecutor() as pool, socket.create_server(words[1], family=socket.AF_UNIX) as server:
        server.settimeout(60)
        ends: list[Future[object]] = [
            pool.submit(lambda: faultlab.run(run=words, ranks=1, time_limit=600, out=out))
        ]
        with server.accept()[0] as observed:
            ends.append(pool.submit(python, *words))
            with server.accept()[0] as plain:
                for kind in ["blocking"] * 1000 + ["async"] * 300:
                    for contender, own in zip((observed, plain), times[kind], strict=True):
                        contender.sendall(f"{kind}\n".encode())
                        own.append(float(contender.recv(64)))
        for end in ends:
            end.result()
    return times


def operation_rows(out: str) -> list[Row]:
    def added(kind: str) -> str:
        (best, plain_best), (usual, plain_usual) = (map(of, times[kind]) for of in (min, median))
        in_the_median = f"{usual - plain_usual:.0f} µs to {plain_usual:.0f} µs in the median one"
        return f"{best - plain_best:.0f} µs added to {plain_best:.0f} µs in the best batch; {in_the_median}"

    times = batches_us(out)
    return [
        Row("observing one operation", added("blocking")),
        Row("observing one with `async_op=True`, and its wait", added("async")),
    ]


def plugin_row(out: str) -> Row:
    """The best of many starts, with no other plugin: pytest's start varies by more than the whole target."""
    Path(out, "test_nothing.py").write_text("def test_nothing(): pass")
    words = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "test_nothing.py")

    def start_s(*more: str) -> float:
        return python(*words, *more, cwd=out, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")[0]

    loaded, without = zip(*[(start_s("-p", "faultlab.plugin"), start_s()) for _ in range(40)], strict=True)
    added_ms = (min(loaded) - min(without)) * 1000
    return Row(
        "the plugin, installed but unused", f"{added_ms:.1f} ms added", "at most 10 ms", added_ms <= 10
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        rows = [*function_rows(out), script_row(out)]
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows += [*operation_rows(out), plugin_row(out)]
    finish(
        [*rows, Row("the harness process, at its peak", f"{peak_mb:.0f} MB", "under 100 MB", peak_mb < 100)]
    )


if __name__ == "__main__":
    main()
