"""The first three derivatives of traced NumPy against JAX's."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from support.numpy_tracing import traced
from support.programs import Program, flattened

from distnet.tensor.transforms import derivative

SOURCES = [
    "np.tanh(x @ w).var(0), np.hypot(x, y), np.arctan2(x, y), u**y, np.logaddexp(x, y), np.sinc(x)",
    "x.prod(1), x.cumprod(0), x.max(0), np.sort(x), np.median(x, 1), np.interp(x, np.arange(4.0) - 2, v)",
    "x[np.arange(5), i], w[k], np.pad(x, 2, 'reflect'), np.einsum('bi,bij,bj->b', x, a, y), np.gradient(x, axis=1)",
    "abs(fft.fft2(x + 1j * y)), fft.irfft(fft.rfft(x, 131) ** 2), np.sqrt(x + 1j * y).real",
    "la.solve(a, v), la.det(a / 5), la.slogdet(a)[1], la.cholesky(a @ a.mT), la.norm(x, 3, 1)",
    "la.eigh(a + a.mT)[1] ** 2, la.svd(w, full_matrices=False)[0] ** 2, la.pinv(w), la.qr(w)[1] ** 2",
    "special.erf(x), special.log_ndtr(x), special.gammaln(u), special.digamma(1 + u), special.i0e(x), special.logit(u)",
]


@pytest.mark.parametrize("source", SOURCES)
def test_derivatives_along_a_direction(source):
    program = Program(source)
    arrays, direction = program.inputs(), program.inputs(seed=1)

    def along(function, library, step):
        moved = {name: x + step * direction[name] if x.dtype.kind == "f" else x for name, x in arrays.items()}
        moved = {name: library.asarray(x, like=step) if library is np else jnp.asarray(x) for name, x in moved.items()}
        return sum(library.sin(result).sum() for result in flattened(function(**moved)))

    def slopes(step):
        found = [along(program.function, np, step)]
        for _ in range(3):
            found.append(derivative(found[-1], step))
        return found

    in_jax = program.written_in({"np": jnp, "la": jnp.linalg, "fft": jnp.fft, "special": jax.scipy.special})
    orders = [lambda step: along(in_jax, jnp, step)]
    for _ in range(3):
        orders.append(jax.jacfwd(orders[-1]))
    with jax.enable_x64():
        expected = jax.jit(lambda step: [order(step) for order in orders])(0.0)
    np.testing.assert_allclose(traced(slopes, {"step": np.zeros(())})(), expected, rtol=1e-8)
