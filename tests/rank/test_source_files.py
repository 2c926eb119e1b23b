import os

import pytest
import torch

import faultlab
from faultlab.observe import hook_errors, sites
from faultlab.observe.sites import Code
from tests.support import launch_of, script

ELSEWHERE = "/opt/other/lib/python3.13"


@pytest.mark.parametrize(
    ("file", "kind", "package"),
    [
        ("/home/u/my-packages/train.py", Code.USER, None),
        ("/home/u/my-site-packages/torch/train.py", Code.USER, None),
        ("/home/u/ml-packages/multiprocess/train.py", Code.USER, None),
        ("/home/u/faultlab/train.py", Code.USER, None),
        ("/srv/lib/python3.12/trainer/main.py", Code.USER, None),
        ("code/train.py", Code.USER, None),
        ("<stdin>", Code.USER, None),
        (torch.__file__, Code.LIBRARY, "torch"),
        ("/home/u/my-packages/.venv/lib/python3.10/site-packages/six.py", Code.LIBRARY, "six"),
        ("/usr/lib/python3/dist-packages/torch/nn/module.py", Code.LIBRARY, "torch"),
        ("<eval_with_key>.0", Code.LIBRARY, None),
        (os.__file__, Code.STANDARD, None),
        (f"{ELSEWHERE}/concurrent/futures/thread.py", Code.STANDARD, None),
        ("/usr/lib64/python3.14t/threading.py", Code.STANDARD, None),
        ("<frozen runpy>", Code.STANDARD, None),
        (f"{ELSEWHERE}/site-packages/multiprocess/process.py", Code.STANDARD, "multiprocess"),
        (sites.__file__, Code.OBSERVING, "faultlab"),
        (f"{ELSEWHERE}/site-packages/faultlab/c10d/taps/waits.py", Code.OBSERVING, "faultlab"),
        (faultlab.__file__, Code.OWN, "faultlab"),
        (f"{ELSEWHERE}/site-packages/faultlab/recovery/watchdog.py", Code.OWN, "faultlab"),
    ],
)
def test_a_file_is_classified_by_its_path(file, kind, package):
    assert (sites.kind_of(file), sites.package_of(file)) == (kind, package)


def test_each_listed_part_of_faultlab_exists():
    """If a module moves and a list does not follow, its frames are silently classified wrongly."""
    listed = [*(sites.PACKAGE + part for part in sites.OBSERVING), *hook_errors._HOOKS]
    as_files = [path + "__init__.py" if path.endswith("/") else path for path in listed]
    assert [file for file in as_files if not os.path.isfile(file)] == []


def test_paths_that_py_spy_has_shortened_are_classified():
    files = ["torch/optim/sgd.py", "threading.py", "train.py", "/project/queue.py"]
    kinds = [sites.kind_of(sites.expand_short_path(file)) for file in files]
    assert kinds == [Code.LIBRARY, Code.STANDARD, Code.USER, Code.USER]


def test_source_lines_are_kept_in_a_folder_named_like_one_of_libraries(tmp_path):
    (folder := tmp_path / "my-packages").mkdir()
    path = script(folder, 'dist.init_process_group("gloo")\ndist.barrier()\ndist.broadcast(None, 0)\n')
    run = faultlab.run(faultlab.Scenario(run=str(path), ranks=1), out=tmp_path / "out", check=False)
    barrier = next(call for call in launch_of(run).calls if call.op == "barrier")
    assert (barrier.site, run.ranks[0].error.site) == ((str(path), 7), (str(path), 8))
