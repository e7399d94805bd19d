"""JAX with Optax and donated buffers: each step under `jit`, an epoch as one scan, or that scan on a device a core."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from . import Train, parser, serve
from .jax_models import build


def prepare(workload: Any, precision: str, form: str) -> Train:
    random, optimizer, (x, y) = np.random.default_rng(0), optax.adam(1e-3), map(jnp.asarray, workload.data())
    weights, forward = build(workload)
    state = weights, optimizer.init(weights)

    def lowered(array: Any) -> Any:
        return array.astype(precision) if jnp.issubdtype(array.dtype, jnp.floating) else array

    def cost(weights: Any, x: Any, y: Any) -> Any:
        loss = optax.squared_error if y.dtype == jnp.float32 else optax.softmax_cross_entropy_with_integer_labels
        return loss(forward(*jax.tree.map(lowered, (weights, x))).astype(jnp.float32), y).mean()

    def step(state: Any, x: Any, y: Any, rows: Any) -> Any:
        gradient = jax.grad(cost)(state[0], x[rows], y[rows])
        updates, moments = optimizer.update(
            jax.lax.pmean(gradient, "cores") if form == "sharded" else gradient, state[1]
        )
        return optax.apply_updates(state[0], updates), moments

    def epoch(state: Any, x: Any, y: Any, batches: Any) -> Any:
        return jax.lax.scan(lambda state, rows: (step(state, x, y, rows), None), state, batches)[0]

    if form == "sharded":
        mesh, whole = jax.sharding.Mesh(jax.devices(), "cores"), PartitionSpec()
        specs = whole, whole, whole, PartitionSpec(None, "cores")
        epoch = jax.shard_map(epoch, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
        state, x, y = jax.device_put((state, x, y), jax.NamedSharding(mesh, whole))
    run = jax.jit(step if form == "step" else epoch, donate_argnums=0)

    def train(epochs: int) -> None:
        nonlocal state
        for _ in range(epochs):
            batches = random.permutation(workload.rows).astype(np.int32).reshape(-1, workload.batch)
            for rows in batches if form == "step" else (batches,):
                state = run(state, x, y, rows)
        jax.block_until_ready(state)

    return train


if __name__ == "__main__":
    command = parser()
    command.add_argument("--form", choices=["step", "scan", "sharded"], default="step")
    arguments = command.parse_args()
    if arguments.form == "sharded":
        jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
    serve(arguments, lambda workload: prepare(workload, arguments.precision, arguments.form))
