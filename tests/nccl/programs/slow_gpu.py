"""Trains on the CPU. With an argument, faultlab takes that for a GPU which starts after the last step."""

import contextlib
import sys
import threading
from unittest import mock

import torch

from faultlab.c10d.taps import cuda_events

caught_up = threading.Event()


if sys.argv[1:]:
    mock.patch.multiple(
        cuda_events,
        serves=lambda _: True,
        current_stream=lambda _: (0, 0),
        outside_captures=contextlib.nullcontext,
        Event=lambda *_: mock.Mock(is_reached=caught_up.is_set),
    ).start()

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    (model(torch.ones(4)).sum() * (step + 1)).backward()
    optimizer.step()
caught_up.set()
