"""Which statement the job's source offers as the line to change. The right line ends in `# here`."""

import pytest

from faultlab.audit import statements
from faultlab.audit.statements import Source
from faultlab.audit.stop_flags import StopFlag
from faultlab.protocol.events import Site

HANDLER = "signal.signal(SIGTERM, handler)\ndef handler(*_):\n    job.stop = True\n"
VOTE = "vote = tensor(job.stop)\nall_reduce(vote)\n"


@pytest.fixture
def check(tmp_path):
    def search_in(text, search):
        (path := tmp_path / "train.py").write_text(text)
        marked = [Site(str(path), n) for n, line in enumerate(text.split("\n"), 1) if line.endswith("# here")]
        assert [search(Source([str(path)]), [Site(str(path), 1)])] == (marked or [None])

    return search_in


@pytest.mark.parametrize(
    "text",
    [
        "Popen(['git', 'log'])\nPopen(f'tensorboard --logdir {out}', shell=True)  # here",
        "Popen(['git', 'log'])",
        "Popen(command)",
        "Popen(['tensorboard', one])\nPopen(['tensorboard', other])",
    ],
)
def test_the_start_of_a_leaked_process(check, text):
    check(text, lambda source, _: statements.process_start(source, ["tensorboard --logdir out"]))


@pytest.mark.parametrize(
    "text",
    [
        "config['lr'] = 1\nfor group in opt.param_groups:\n    group['lr'] = rate(loss)  # here",
        "opt.param_groups[0]['lr'] /= 2  # here",
        "opt.param_groups[0]['lr'] = warm\nopt.param_groups[0]['lr'] /= 2",
        "opt.param_groups[0]['lr'] = warm\nscheduler = ReduceLROnPlateau(opt)",
    ],
)
def test_the_assignment_to_the_rate(check, text):
    check(text, lambda source, _: statements.rate_assignment(source))


@pytest.mark.parametrize(
    "text",
    [
        "seen = sorted(names)\nlast = sorted(glob('*.pt'))[-1]  # here",
        "files = os.listdir(out)\nfiles.sort()  # here",
        "last = max(glob('*.pt'), key=getmtime)",
        "last = max(int(name) for name in os.listdir(out))",
        "data = sorted(glob('*.npy'))\nlast = max(glob('*.pt'))",
    ],
)
def test_the_choice_of_a_checkpoint_by_text(check, text):
    check(text, lambda source, _: statements.choice_by_text(source))


@pytest.mark.parametrize(
    "text",
    [
        "if resume:\n    best = state['best']\nbest = float('inf')  # here",
        "best = math.inf\nif resume:\n    best = state['best']",
        "if resume:\n    best = state['best']\nelse:\n    best = math.inf",
        "best = math.inf\nbest = min(best, loss)",
        "best = state['best']\nbest = 0",
        "best = state['best']\nbest += math.inf",
        "s.best = state.get('best')\ns.begin()\ndef begin(self):\n    self.best = math.inf  # here",
        "s.best = state.get('best')\ndef never_called(self):\n    self.best = math.inf",
        "s.best = state['best']\nsuper().__init__()\ndef __init__(self):\n    self.best = math.inf",
        "s.best = state['best']\ns.add()\ndef add(self):\n    self.best = loss\n    self.best = math.inf",
    ],
)
def test_the_reset_of_a_restored_variable(check, text):
    check(text, lambda source, _: statements.reset(source, "best", "inf"))


@pytest.mark.parametrize(
    "text",
    [
        "for n, batch in enumerate(loader):\n    if n < done:  # here\n        continue",
        "for batch in islice(loader, done, None):  # here\n    train()",
        "for batch in islice(loader, most):\n    if is_empty(batch):\n        continue",
        "batch = next(batches)\nislice(other, done, None)",
    ],
)
def test_the_dropping_of_batches(check, text):
    check(text, statements.batch_dropping)


@pytest.mark.parametrize(
    "text",
    [
        "while step < steps and not job.stop:  # here\n    train()",
        "leave = job.stop\nif leave:  # here\n    sys.exit(143)",
        "def told():\n    return job.stop\nif told():  # here\n    save()\n    sys.exit(143)",
        f"{VOTE}if job.stop:\n    print('soon')\nif vote.item():\n    sys.exit(143)",
        f"{VOTE}job.stop = vote.item()\nif job.stop:\n    sys.exit(143)",
    ],
)
def test_the_test_of_a_ranks_own_flag(check, text):
    check(HANDLER + text, lambda *found: StopFlag(*found).test_without_agreement())


@pytest.mark.parametrize(
    "text",
    [
        "while True:\n    if step > steps:\n        break\n    if vote.item():\n        break  # here",
        "while True:\n    if vote.item():\n        break\nif vote.item():\n    sys.exit()  # here",
        "if vote.item():\n    sys.exit(143)\nif is_done:\n    sys.exit(0)",
        "def leave():\n    if not vote.item():\n        return",
    ],
)
def test_the_exit_with_status_0(check, text):
    check(HANDLER + VOTE + text, lambda *found: StopFlag(*found).exit_with_0())


@pytest.mark.parametrize(
    "text", ["if job.stop:\n    time.sleep(60)  # here", "if job.stop:\n    time.sleep(1)\ntime.sleep(60)"]
)
def test_the_sleep_that_outlasts_the_grace(check, text):
    check(HANDLER + text, lambda *found: StopFlag(*found).sleep_beyond(30))


def test_a_module_that_the_job_imports_is_searched_too(tmp_path):
    (tmp_path / "train.py").write_text("from files import newest")
    (tmp_path / "files.py").write_text("import train\nnewest = max(glob('*'))")
    source = Source([str(tmp_path / "train.py"), str(tmp_path / "gone.py")])
    assert str(statements.choice_by_text(source)) == "files.py:2"
