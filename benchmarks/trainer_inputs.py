"""Writes a trainer's made-up data, tokenizer and tiny model or configuration into the current folder.

python trainer_inputs.py TRAINER, in that trainer's environment
"""

import json
import random
import sys
from pathlib import Path

WORDS = ["a", "the", "cat", "dog", "bird", "sees", "finds", "small", "red", "tree", "river", "and", "near"]
SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *WORDS])}
SEQUENCE_LENGTH = 16

rng = random.Random(0)


def write_texts(count: int) -> None:
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(8, 24))) for _ in range(count))
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token=SPECIAL_TOKENS["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def for_trl() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained("model")
    write_tokenizer(Path("model"))
    write_texts(16)  # An epoch has 4 steps.


def for_litgpt() -> None:
    import torch
    from litdata.streaming import Cache, TokensLoader

    for split in ("train", "val"):
        folder = Path("data", split).absolute()
        folder.mkdir(parents=True)
        cache = Cache(str(folder), chunk_bytes="1MB", item_loader=TokensLoader(SEQUENCE_LENGTH + 1))
        cache[0] = torch.tensor(rng.choices(range(len(VOCABULARY)), k=500), dtype=torch.int32)
        cache.done()
        cache.merge()
    model = {"block_size": SEQUENCE_LENGTH, "padded_vocab_size": 32, "n_layer": 1, "n_head": 2, "n_embd": 16}
    config = {
        "model_name": "tiny",
        "model_config": {"name": "tiny", **model},
        "out_dir": "out",
        "devices": 2,
        "logger_name": "csv",
        "data": {
            "class_path": "litgpt.data.LitData",
            "init_args": {"data_path": "data", "split_names": ["train", "val"], "num_workers": 0},
        },
        "train": {
            "max_tokens": 6 * 2 * SEQUENCE_LENGTH,  # These make 6 steps.
            "global_batch_size": 2,
            "micro_batch_size": 1,
            "save_interval": 2,
            "lr_warmup_steps": 1,
            "max_norm": 1.0,
        },
        "eval": {"max_iters": 1, "final_validation": False},
    }
    Path("tiny.yaml").write_text(json.dumps(config, indent=2))  # JSON is YAML too.


def for_torchtitan() -> None:
    write_tokenizer(Path("tokenizer"))
    write_texts(40)


if __name__ == "__main__":
    {"trl": for_trl, "litgpt": for_litgpt, "torchtitan": for_torchtitan}[sys.argv[1]]()
