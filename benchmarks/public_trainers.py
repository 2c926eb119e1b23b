"""Three trainers from PyPI, each with its own command line, and the environments that they run in.

Their requirements conflict, so each has an environment of its own. All borrow torch from a further one.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TORCH = ("torch==2.14.1", "torchvision==0.29.1")


class Trainer(NamedTuple):
    name: str
    packages: tuple[str, ...]  # These are the trainer, and the libraries that save and load for it.
    command: str
    needs_gpus: bool


TRAINERS = (
    Trainer(
        "trl",
        ("trl==1.21.0", "transformers==5.27.1", "accelerate==1.16.0", "datasets==5.2.0"),
        "trl sft --nproc_per_node 2 --model_name_or_path model --dataset_name data --output_dir out "
        "--max_steps 6 --save_steps 2 --per_device_train_batch_size 2 --use_cpu",
        needs_gpus=False,
    ),
    Trainer(
        "litgpt",
        ("litgpt==0.5.13", "lightning==2.6.6", "litdata==0.2.59", "tokenizers==0.22.2"),
        "litgpt pretrain --config tiny.yaml",
        needs_gpus=True,
    ),
    Trainer(
        "torchtitan",
        ("torchtitan==0.2.2", "torchdata==0.11.0", "datasets==5.2.0", "tokenizers==0.22.2"),
        "torchrun --nproc_per_node 2 -m torchtitan.train --model.name llama3 --model.flavor debugmodel "
        "--model.hf_assets_path tokenizer --training.dataset c4_test --training.dataset_path data "
        "--training.seq_len 16 --training.local_batch_size 1 --training.steps 6 "
        "--lr_scheduler.warmup_steps 2 --checkpoint.enable --checkpoint.interval 2",
        needs_gpus=True,
    ),
)


def install(trainer: Trainer, environments: Path) -> Path:
    """Install a trainer and this checkout of faultlab, and return the folder that holds their commands."""
    shared, own = environments / "torch", environments / trainer.name
    if not (shared / "bin/pip").exists():
        venv.create(shared, symlinks=True, with_pip=True)
    _pip_install(shared, *TORCH)
    if not own.exists():
        venv.create(own, symlinks=True)
    (_site_packages(own) / "borrowed.pth").write_text(f"{_site_packages(shared)}\n")
    torchrun = own / "bin/torchrun"  # torch's own would start the shared environment's Python.
    torchrun.write_text((shared / "bin/torchrun").read_text().replace(str(shared), str(own)))
    torchrun.chmod(0o755)
    _pip_install(own, *TORCH, *trainer.packages, "--editable", str(ROOT))
    return own / "bin"


def write_inputs(trainer: Trainer, programs: Path, folder: Path, env: dict[str, str]) -> None:
    script = ROOT / "benchmarks/trainer_inputs.py"
    subprocess.run([programs / "python", "-I", script, trainer.name], cwd=folder, env=env, check=True)


def _site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment)}))


def _pip_install(environment: Path, *arguments: str) -> None:
    command = [environment / "bin/python", "-m", "pip", "install", "--quiet", *arguments]
    subprocess.run(command, stdout=sys.stderr, check=True)
