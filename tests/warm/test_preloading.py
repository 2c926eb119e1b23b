"""Later runs preload what the first imported, and no program can tell but by the time that it takes."""

import os

import pytest
import torch

from tests.support import launch_of, script


@pytest.fixture
def run(lab, installed, tmp_path):
    """Runs a script once more, and gives the lines that it printed and what could not be preloaded."""

    def once(body, *arguments, **keys):
        done = lab.run(run=[script(tmp_path, body), *arguments], ranks=1, env=installed.env, **keys)
        return done.ranks[0].output.splitlines(), launch_of(done).cold_starts

    return once


def test_a_preloaded_module_is_not_there_until_it_is_imported(run, installed):
    installed.add("plain/__init__", "from plain import early")
    for name in ("plain/early", "plain/late", "needed"):
        installed.add(name, "import needed" if name == "plain/late" else "")
    body = """
        import importlib.util
        def show(): print([name for name in sorted(sys.modules) if name.startswith(("plain", "needed"))])
        print(importlib.util.find_spec("plain").origin)
        show()
        import plain
        show()
        print(hasattr(plain, "late"))
        from plain import late
        show()
        print(plain.preloaded(), plain.late.preloaded())
    """
    (*first, cold), _ = run(body)
    (*second, warm), notes = run(body)
    assert first[1:] == ["[]", "['plain', 'plain.early']", "False", first[-1]]
    assert second == first
    assert (cold, warm, notes) == ("False False", "True True", [])


def test_a_package_that_loads_another_module_under_its_own_name_is_preloaded(run, installed):
    package = """
        import importlib, sys
        me = sys.modules.pop("twofold")
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "inner"))
        inner = importlib.import_module("twofold")
        del sys.path[0], sys.modules["twofold.part"]
        sys.modules["twofold"] = me
        importlib.import_module("twofold.part")
    """
    installed.add("twofold/__init__", package)
    installed.add("twofold/inner/twofold", "import sys\nsys.modules['twofold.part'] = os\nVALUE = 1")
    installed.add("twofold/part", "VALUE = 2")
    body = """
        import twofold
        print(twofold.inner.VALUE, sys.modules["twofold.part"].VALUE, twofold.preloaded())
    """
    assert [run(body), run(body)] == [(["1 2 False"], []), (["1 2 True"], [])]


UNFIT = {
    "reads RANK": "VALUE = os.environ.get('RANK')",
    "may read RANK": "VALUE = dict(os.environ).get('RANK')",
    "reads the default process group": "import torch.distributed as d\nVALUE = d.is_initialized()",
    "reads LOCAL_WORLD_SIZE": "VALUE = os.environb[b'LOCAL_WORLD_SIZE']",
    "raises AttributeError": "import __main__\nVALUE = __main__.RANK",
    "starts a thread": """
        import threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        VALUE = threading.active_count()
    """,
    "opens a descriptor": "VALUE = (FILE := open(__file__)).read(6)",
    "sets a signal handler": "import signal\nVALUE = signal.signal(signal.SIGTERM, print)",
    "reads the current folder": "VALUE = os.path.basename(os.getcwd())",
    "reads the command line": "import sys\ndef parse(args=sys.argv[1:]): return args\nVALUE = parse()",
    "command line": "from sys import argv\nVALUE = None",
    "writes to it": "VALUE = os.mkdir('logs')",
    "Python's global random": "import random\nVALUE = random.seed(1)",
    "torch's global random": "import torch\nVALUE = len(torch.rand(1))",
}


@pytest.mark.parametrize(("number", "reason"), list(enumerate(UNFIT)), ids=UNFIT)
def test_a_module_that_a_fork_would_change_is_left_out_with_its_importers(run, installed, number, reason):
    installed.add(f"unfit{number}", UNFIT[reason])
    installed.add(f"importer{number}", f"import fit{number}\nfrom unfit{number} import VALUE")
    installed.add(f"fit{number}")
    body = f"""
        dist.init_process_group("gloo")
        import fit{number} as fit, importer{number} as importer
        print(importer.VALUE)
        print(importer.preloaded(), fit.preloaded())
    """
    first, _ = run(body)
    second, [note] = run(body)
    assert second[-2:] == [first[-2], "False True"]
    assert f"unfit{number}" in note
    assert reason in note


def test_what_an_import_prints_and_sets_happens_at_the_programs_own_import(run, installed):
    installed.add("talks", "print('imported')\nos.environ['TALKS'] = 'yes'")
    body = """
        print(os.environ.get("TALKS"))
        import talks
        print(os.environ.get("TALKS"), talks.preloaded())
    """
    assert run(body)[0] == ["None", "imported", "yes False"]
    assert run(body)[0] == ["None", "imported", "yes True"]


def test_a_variable_that_the_program_sets_alike_in_each_run_is_set_for_the_preloading(run, installed):
    installed.add("mirror", "VALUE = os.environ.get('MIRROR')")
    installed.add("unset", "VALUE = os.environ.get('MIRROR')")
    installed.add("cache", "VALUE = os.environ.get('CACHE')")
    body = """
        import unset
        os.environ.update(MIRROR="file://mirror", CACHE=os.getcwd())
        import mirror, cache
        print(unset.VALUE, mirror.VALUE, cache.VALUE == os.getcwd())
        print(unset.preloaded(), mirror.preloaded(), cache.preloaded())
    """
    run(body)
    printed, notes = run(body)
    assert printed == ["None file://mirror True", "True True False"]
    assert notes == ["not preloaded: cache reads CACHE when it is imported"]


@pytest.mark.slow
def test_what_was_learned_holds_for_a_warm_parent_with_other_variables(run, installed, monkeypatch):
    installed.add("home", "VALUE = os.environ['CACHE_HOME']")
    body = "import home\nprint(home.VALUE, home.preloaded())"
    monkeypatch.setenv("CACHE_HOME", "/first")
    assert run(body) == (["/first False"], [])
    monkeypatch.setenv("CACHE_HOME", "/second")
    assert run(body) == (["/second True"], [])


def test_modules_that_only_a_later_run_imports_are_added(run, installed):
    installed.add("always", "def work(): pass")
    installed.add("on_resume", "from always import work")
    body = """
        import always
        print(always.PID, "on_resume" in sys.modules)
        if sys.argv[1:]:
            import on_resume
            print(on_resume.preloaded(), on_resume.work is always.work)
    """
    run(body)
    (importer, before), _ = run(body, "resume")
    assert before == "False True"
    assert run(body, "resume") == ([importer, "True True"], [])
    assert run(body) == ([importer], [])


STORES_RANK = "def only(): return only.rank\nonly.rank = int(os.environ.get('LOCAL_RANK', 0))\n"
USES_OF_RANK = {
    "stores": "",
    "compares": "VALUE = only() == 0",
    "keeps": "KEPT = [only.rank]",
    "prints": "VALUE = f'{only.rank}'",
}


@pytest.mark.parametrize("use", USES_OF_RANK)
def test_a_module_that_only_stores_the_rank_is_preloaded_and_has_each_ranks_own(
    lab, installed, tmp_path, use
):
    installed.add(f"rank_{use}", STORES_RANK)
    installed.add(f"user_{use}", f"from rank_{use} import only\nVALUE = KEPT = None\n{USES_OF_RANK[use]}")
    body = f"""
        import user_{use} as user
        dist.init_process_group("gloo")
        print(user.only(), user.VALUE, user.KEPT)
        print(user.preloaded())
        dist.destroy_process_group()
    """
    first, second = (
        [rank.output.splitlines()[-2:] for rank in done.ranks]
        for done in (lab.run(run=[script(tmp_path, body)], ranks=2, env=installed.env) for _ in range(2))
    )
    assert [line[0] for line, _ in first] == ["0", "1"]
    assert second == [[line, str(use == "stores")] for line, _ in first]


def test_a_module_of_yours_is_compiled_once_but_runs_in_each_process_as_it_is_now(run, tmp_path):
    body = """
        compiled = []
        sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[1])))
        import long_module as own
        print(own.VALUE, own.PID == os.getpid(), own.work.__code__.co_filename == own.__file__)
        print(own.__file__ in compiled)
    """
    module, printed = tmp_path / "long_module.py", []
    for value in (1, 1, 2):
        module.write_text(f"import os\nPID, VALUE = os.getpid(), {value}\ndef work(): pass\n" + "#" * 1000)
        os.utime(module, (0, 0))
        printed += run(body)[0]
    assert printed == ["1 True True", "True", "1 True True", "False", "2 True True", "True"]
    assert not (tmp_path / "__pycache__").exists()


def test_a_lazy_package_still_imports_what_it_hands_out(run, installed):
    installed.add("lazy/model", "class Model: pass")
    installed.add("lazy/trainer", "from lazy import Model")
    getter = """
        def __getattr__(name):
            if name != "Model":
                raise AttributeError(name)
            from lazy.model import Model
            globals()[name] = Model
            return Model
    """
    installed.add("lazy/__init__", getter)
    body = """
        from lazy import Model
        print(sys.modules[Model.__module__].preloaded())
        import lazy.trainer
    """
    assert [run(body)[0] for _ in range(2)] == [["False"], ["True"]]


def test_changed_files_are_read_again(run, installed, tmp_path):
    body = "import own, upgraded\nprint(own.VALUE, upgraded.VALUE, upgraded.preloaded())"
    printed = []
    for value in (1, 1, 22):
        if not printed or value != 1:
            installed.add("upgraded", f"VALUE = {value}")
            (tmp_path / "own.py").write_text(f"VALUE = {value}")
        printed += run(body)[0]
    assert printed == ["1 1 False", "1 1 True", "22 22 True"]


CHANGES = {
    "reads SURPRISE": "os.environ['SURPRISE'] = 'set'",
    "a module of its own": "sys.modules['below'] = type(sys)('below'); sys.modules['below'].VALUE = 'set'",
    "a module of that name": "open('below.py', 'w').write('VALUE = \"set\"'); sys.path[:0] = [os.getcwd()]",
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", CHANGES)
def test_a_run_that_meets_a_preloaded_module_in_a_new_way_is_made_again_without(run, installed, reason):
    installed.add("below", "VALUE = os.environ.get('SURPRISE')")
    installed.add("above", "from below import VALUE")
    body = f"""
        if sys.argv[1:]:
            {CHANGES[reason]}
        import above
        print(above.VALUE, above.preloaded())
    """
    assert [run(body)[0] for _ in range(2)] == [["None False"], ["None True"]]
    printed, [note] = run(body, "changes")
    assert printed == ["set False"]
    assert reason in note


def test_a_call_is_reached_under_an_alias_in_a_preloaded_module(run, installed):
    installed.add("defines", "def work(): return 'worked'")
    installed.add("aliases", "from defines import work as job")
    body = "import defines\nimport aliases\nprint(aliases.job(), aliases.preloaded())"
    faults = [{"do": "delay", "duration": 0, "rank": 0, "at": "call:defines.work"}]
    assert [run(body, faults=faults)[0] for _ in range(2)] == [["worked False"], ["worked True"]]


def test_threads_that_import_a_module_at_once_all_get_it(run, installed):
    for number in range(50):
        installed.add(f"many/part{number}")
    installed.add("many/__init__", "from many import " + ", ".join(f"part{n}" for n in range(50)))
    body = """
        sys.setswitchinterval(1e-6)
        together, found = threading.Barrier(4), []
        def work():
            together.wait()
            import many
            from many.part49 import preloaded
            found.append(many.part0.preloaded() and preloaded())
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(found)
    """
    assert [run(body)[0] for _ in range(2)] == [[str([False] * 4)], [str([True] * 4)]]


KEPT = {
    "a file": "keeps.kept = open(1, 'w', closefd=False); keeps.kept.write('at the end')",
    "a destructor": "class Last:\n    def __del__(self, write=os.write): write(1, b'at the end')\n"
    "keeps.kept = Last()",
}


@pytest.mark.parametrize("kept", KEPT)
def test_shutdown_still_ends_what_a_library_keeps_for_the_program(run, installed, kept):
    installed.add("keeps")
    body = f"import keeps\nprint(keeps.preloaded())\n{KEPT[kept]}"
    assert [run(body)[0] for _ in range(2)] == [["False", "at the end"], ["True", "at the end"]]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="the compiler of torch 2.9 cannot be preloaded")
def test_the_pinned_default_group_still_shows(run):
    body = """
        from faultlab.c10d import census
        torch.manual_seed(0)
        if sys.argv[1:]:
            import torch._dynamo
        dist.init_process_group("gloo")
        torch.optim.SGD([torch.zeros(1)])
        dist.destroy_process_group()
        print(bool(census.native_threads()))
        print(torch._dynamo.config.debug_dir_root.startswith(os.getcwd()))  # if it was imported here
    """
    assert run(body)[0][-2:] == ["True", "True"]
    printed, notes = run(body)
    assert (printed[-2:], notes) == (["True", "False"], [])
    assert run(body, "early")[0][-2:] == ["False", "False"]
