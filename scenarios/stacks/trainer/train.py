"""A tiny job under Hugging Face Trainer, which resumes from the last checkpoint in its folder.

The model is made from a configuration, so nothing is downloaded.
"""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 8))]
arguments = TrainingArguments(
    "out",
    max_steps=6,
    save_steps=2,
    per_device_train_batch_size=4,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
last = get_last_checkpoint("out") if os.path.isdir("out") else None
Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=last)
