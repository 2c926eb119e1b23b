"""Which lines make a seed of the time, the pid or the system's entropy, and nothing else of them."""

import pytest

from faultlab.rank.entropy.seed_lines import seed_lines


def lines_in(folder, source):
    (path := folder / "job.py").write_text(source)
    return sorted(seed_lines(str(path)))


@pytest.mark.parametrize(
    "source",
    [
        "torch.manual_seed(int(time.time()) + os.getpid())",
        "args.seed = int.from_bytes(os.urandom(4), 'big')",
        "config['seed'] = datetime.now().microsecond",
        "train(seed=secrets.randbits(32))",
        "rng = np.random.default_rng(time.time_ns())",
        "parser.add_argument('--seed', type=int, default=int(time.time()))",
        "raw = os.urandom(4)\nnumber = int.from_bytes(raw, 'big')\nrandom.seed(number)",
        "def fresh(): return uuid.uuid4().int\nrandom.seed(fresh())",
        "def make_seed(): return secrets.randbelow(1000)",
    ],
)
def test_a_seed_is_found(tmp_path, source):
    assert lines_in(tmp_path, source) == [1]


@pytest.mark.parametrize(
    "source",
    [
        "folder = f'run-{seed}-{uuid.uuid4()}'",
        "run = uuid.uuid4()\nrandom.seed(run.int)\nos.mkdir(run.hex)",
        "start(seed=secrets.randbits(32), key=secrets.token_hex(8))",
        "began = time.time()\nrandom.seed(began)\nprint(time.time() - began)",
        "seed_deadline = time.time() + 60",
        "fetch_seeds(url, time.time() + 5)",
        "seed = 1\nport = 20000 + secrets.randbelow(1000)",
        "seed = (time.time()",
    ],
)
def test_a_name_a_key_a_port_and_a_deadline_are_not(tmp_path, source):
    assert lines_in(tmp_path, source) == []
