"""PyTorch with fused Adam and channels last: on all cores or, under MPICH's mpiexec, as DDP on gloo."""

import os

import torch
import torch.distributed as distributed
from torch import nn

from ..workloads import Workload
from . import Train, parser, serve
from .torch_models import Cost

RANK, SIZE = int(os.environ.get("PMI_RANK", 0)), int(os.environ.get("PMI_SIZE", 1))


def prepare(workload: Workload, precision: str, compiles: bool) -> Train:
    torch.manual_seed(0)
    model, (x, y) = Cost(workload), map(torch.from_numpy, workload.data())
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
                    cost = forward(x.index_select(0, rows), y.index_select(0, rows))
                cost.backward()
                optimizer.step()

    return train


if __name__ == "__main__":
    command = parser()
    command.add_argument("--compile", action="store_true")
    arguments = command.parse_args()
    if SIZE > 1:
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{arguments.socket}.store", rank=RANK, world_size=SIZE)
    serve(arguments, lambda workload: prepare(workload, arguments.precision, arguments.compile))
    if SIZE > 1:
        distributed.barrier()
        os._exit(0)  # gloo at times aborts while closing its connections between hosts
