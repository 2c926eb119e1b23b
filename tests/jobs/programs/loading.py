"""Training loops that get their batches in many ways. Each function returns what its steps trained on."""

import itertools
import logging
from importlib import import_module

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

# Every element of a sample is its index.
DATA = TensorDataset(torch.arange(12.0)[:, None].repeat(1, 3))


class Trainer:
    def __init__(self, model=None):
        self.model = model or nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.0001)
        self.trained = []

    def step(self, *batches, prepare=lambda x: x[:, :2]):
        self.optimizer.zero_grad()
        for (x,) in batches:
            self.model(prepare(x)).sum().backward()
        self.optimizer.step()
        self.trained.append([[int(index) for index in x[:, 0]] for (x,) in batches])

    def train(self, batches, **keys):
        for batch in batches:
            self.step(batch, **keys)


def shuffled(data=DATA, **keys):
    return DataLoader(data, 3, shuffle=True, **keys)


def one_ahead(loader):
    for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
        yield batch


def scaled(x):
    return x[:, :2] / 2


def loaders():
    trainer = Trainer()
    trainer.model(next(iter(shuffled()))[0][:, :2]).sum().backward()  # a trial pass
    trainer.train(shuffled(Subset(Subset(DATA, range(2, 12)), [9, 0, 4, 5])))
    trainer.train(itertools.islice(shuffled(), 2, None), prepare=scaled)
    trainer.train(one_ahead(shuffled()))
    trainer.train(itertools.islice(itertools.cycle(shuffled()), 6))
    trainer.step(*shuffled())
    for batch in shuffled():
        for (x,) in DataLoader(DATA, 6):  # validation, which has forgotten `no_grad`
            trainer.model(x[:, :2])
        trainer.step(batch)
    with_workers = shuffled(num_workers=1, persistent_workers=True)
    trainer.train(itertools.islice(with_workers, 1))
    trainer.train(with_workers)
    copying = Trainer(nn.Linear(3, 1))
    copying.train(one_ahead(shuffled()), prepare=torch.clone)  # as a move to a GPU does
    return trainer.trained + copying.trained


class Wrapped(nn.Linear):
    def __call__(self, x):  # as the layers of transformers have
        return super().__call__(x)


def compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(Wrapped(2, 2), nn.Linear(2, 1))
    model[0](torch.zeros(2))  # It is called as an outermost module first, and is traced later.
    model[1].register_forward_hook(lambda module, inputs, output: output + 1)
    trainer = Trainer(torch.compile(model, backend=backend, fullgraph=True))
    trainer.train(one_ahead(shuffled()))
    whole = torch.compile(lambda x: model(x[:, :2]).sum(), backend=backend, fullgraph=True)
    for (x,) in shuffled():
        whole(x).backward()
        trainer.optimizer.step()
        trainer.trained.append([[int(index) for index in x[:, 0]]])
    assert len(graphs) == 2
    return trainer.trained


def compiled_in_place():
    trainer = Trainer(Wrapped(2, 1))
    trainer.model.compile(backend="eager")
    trainer.train(shuffled())
    return trainer.trained


def accelerate():
    wrappers, trainer = import_module("accelerate.data_loader"), Trainer()
    loader = wrappers.prepare_data_loader(shuffled(), num_processes=2, process_index=1)
    trainer.train(loader, prepare=scaled)
    trainer.train(wrappers.skip_first_batches(loader, 1), prepare=scaled)
    trainer.train(wrappers.DataLoaderShard(DATA, batch_size=3, skip_batches=2), prepare=scaled)
    return trainer.trained


def lightning():
    library, trained = import_module("lightning"), []
    logging.disable(logging.WARNING)

    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch, number):
            if number % 2 == 0:
                trained.append([])
            trained[-1].append([int(index) for index in batch[0][:, 0]])
            return self.layer(scaled(batch[0])).sum()

        def validation_step(self, batch, number):
            self.layer(scaled(batch[0]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0001)

    library.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        val_check_interval=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(), shuffled(), DataLoader(DATA, 4))
    return trained
