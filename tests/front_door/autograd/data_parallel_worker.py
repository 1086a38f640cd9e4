"""One of two processes that train a model. Arguments: the rank, the device, and a folder for the rest."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tilefuse
from tilefuse import ops

RANKS, ROWS, STEPS = 2, 8, 4


def loss(o, x, labels, w1, b1, w2):
    return o.cross_entropy(o.linear(o.gelu(o.linear(x, w1, b1)), w2), labels)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second = torch.nn.Linear(6, 12), torch.nn.Linear(12, 4, bias=False)
        self.function = function

    def forward(self, x, labels):
        return self.function(x, labels, self.first.weight, self.first.bias, self.second.weight)


def train(function, rows, place="cpu", wrap=lambda model: model):
    """The losses, and the parameters at the end."""
    torch.manual_seed(0)
    x, labels = (
        torch.randn(RANKS * ROWS, 6)[rows].to(place),
        torch.randint(4, (RANKS * ROWS,))[rows].to(place),
    )
    model = wrap(Model(function).to(place))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        value = model(x, labels)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses, [parameter.detach().cpu() for parameter in model.parameters()]


def main(rank, device, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    jitted = tilefuse.jit(lambda *values: loss(ops, *values), device=device)
    place = "cuda" if device == "cuda" else "cpu"
    results = train(jitted, slice(rank * ROWS, (rank + 1) * ROWS), place, DistributedDataParallel)
    # The simulator needs no binaries, so ask for them: both processes then fill the cache at once.
    model = Model(None).to(place)
    batch = torch.zeros(ROWS, 6, device=place), torch.zeros(ROWS, dtype=torch.long, device=place)
    dist.barrier()
    cubins = [
        kernel.cubin for kernel in jitted.compile_training(*batch, *model.parameters()).backward.kernels
    ]
    torch.save((*results, [len(cubin) for cubin in cubins]), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
