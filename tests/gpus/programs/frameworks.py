"""Two steps on the GPU path of Trainer, Lightning, accelerate or torchvision. Nothing is downloaded."""

import sys

import torch
import torch.distributed as dist

import faultlab


def transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 4))]
    arguments = TrainingArguments("out", max_steps=2, save_steps=1, bf16=True, tf32=True, report_to=[])
    Trainer(model, arguments, train_dataset=data).train()
    return arguments.device


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

        def training_step(self, batch):
            assert batch.device == self.device
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    keys = {"precision": "bf16-mixed", "sync_batchnorm": True, "max_steps": 2, "logger": False}
    trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", **keys)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, pin_memory=True))
    return trainer.strategy.root_device


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(mixed_precision="fp16"), torch.nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        accelerator.backward(model(torch.ones(4, device=accelerator.device)).mean())
        optimizer.step()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    return accelerator.device


def torchvision():
    from torchvision import models, ops  # it compares its version of CUDA with torch's

    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(models.shufflenet_v2_x0_5(num_classes=2).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.rand(2, 3, 32, 32, device="cuda")).mean().backward()
        optimizer.step()
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6]], device="cuda")
    assert ops.nms(boxes, torch.tensor([3.0, 2, 1], device="cuda"), 0.5).tolist() == [0, 2]
    return next(model.parameters()).device


device = globals()[sys.argv[1]]()
faultlab.record("used", f"{dist.get_backend()} on {device}")
dist.destroy_process_group()
