"""One replica group under torchft. It trains on with whichever groups the lighthouse knows to be alive."""

import argparse
import time
from datetime import timedelta

import torch
import torchft
import torchft.manager
from torchft.checkpointing.pg_transport import PGTransport

LOOPBACK = "127.0.0.1"


def listen_on_loopback():
    """A Manager's server binds every interface, and no option changes that."""
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: server(**options | {"bind": f"{LOOPBACK}:0"})


def train(args):
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 8)
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def load(state):
        model.load_state_dict(state["model"])
        sgd.load_state_dict(state["optimizer"])

    timeout = timedelta(seconds=args.timeout)
    group = torchft.ProcessGroupGloo(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": sgd.state_dict()},
        load_state_dict=load,
        min_replica_size=1,
        replica_id=f"replica_{args.replica}",
        hostname=LOOPBACK,
        timeout=timeout,
        quorum_timeout=timeout,
        init_sync=False,  # the seed has made the groups equal
        # The default transport is an HTTP server, which would also bind every interface.
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    replica, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, sgd)

    # The first group to start waits for the other, or it would be done before that one had begun.
    # The wait is limited, because the other may have died while starting.
    deadline_s = time.monotonic() + args.patience
    while manager.num_participants() < 2 and time.monotonic() < deadline_s:
        time.sleep(0.1)
        manager.start_quorum(timeout=timedelta(seconds=60))

    while manager.current_step() < args.steps:
        data = torch.Generator().manual_seed(manager.current_step() * 1000 + args.replica)
        optimizer.zero_grad()
        replica(torch.randn(16, 32, generator=data)).square().mean().backward()
        optimizer.step()
    print(f"finished {manager.current_step()} steps, with {manager.num_participants()} of 2 groups left")
    manager.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replica", type=int)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--timeout", type=float, default=6, help="of collectives and quorums, in seconds")
    parser.add_argument("--patience", type=float, default=20, help="with the other group's start, in seconds")
    listen_on_loopback()
    train(parser.parse_args())
