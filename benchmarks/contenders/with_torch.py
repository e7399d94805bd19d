"""PyTorch with fused Adam and channels last: on all cores or, under MPICH's mpiexec, as DDP on gloo."""

import os

import torch
import torch.distributed as distributed
from torch import nn

from ..workloads import Workload
from . import Train, parser, report

RANK, SIZE = int(os.environ.get("PMI_RANK", 0)), int(os.environ.get("PMI_SIZE", 1))


class Flatten(nn.Module):
    """In memory order, so that nothing is copied."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def build(workload: Workload) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in workload.convolution_sizes():
        layers += [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [Flatten()] if layers else []
    for inputs, outputs in workload.dense_sizes():
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True) if workload.activation == "relu" else nn.Tanh()]
    return nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)


def channels_first(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def loss_of(workload: Workload) -> nn.Module:
    return nn.MSELoss() if workload.loss == "mse" else nn.CrossEntropyLoss()


def prepare(workload: Workload, precision: str, compiles: bool) -> Train:
    torch.manual_seed(0)
    model, loss, (x, y) = build(workload), loss_of(workload), map(torch.from_numpy, workload.data())
    if SIZE > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model) if compiles else model

    def train(epochs: int) -> None:
        for _ in range(epochs):
            for batch in torch.randperm(len(x)).split(workload.batch):
                rows = batch.chunk(SIZE)[RANK]
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                    cost = loss(forward(channels_first(x.index_select(0, rows))), y.index_select(0, rows))
                cost.backward()
                optimizer.step()

    return train


def from_first_rank(number: int) -> int:
    shared = torch.tensor(number)
    if SIZE > 1:
        distributed.broadcast(shared, 0)
    return int(shared)


if __name__ == "__main__":
    command = parser()
    command.add_argument("--compile", action="store_true")
    command.add_argument("--store", help="for DDP, a new file that all ranks can reach")
    arguments = command.parse_args()
    if SIZE > 1:
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{arguments.store}", rank=RANK, world_size=SIZE)
    report(arguments, lambda workload: prepare(workload, arguments.precision, arguments.compile), RANK, from_first_rank)
    if SIZE > 1:
        distributed.barrier()
        os._exit(0)  # gloo at times aborts while closing its connections between hosts
