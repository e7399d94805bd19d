# ruff: noqa: E501
"""A program for each part of NumPy that can be traced. `programs.INPUTS` says what the letters stand for.

Each holds for 5 rows, and is smooth at random inputs.
"""

from .programs import Program

_TABLE = """
# ufuncs
x + y, x - 2, 3 * x, x / u, 1 / u, -x, +x, abs(x), x // u, x % u, divmod(x, u), 2**x, u**y, u**2.5
[u**e for e in (-2, -1, 0, 0.5, 1, 2, 3, 4, 5)], k**2, k**0, k**2.0, k**5, abs(k) ** 0.5
[f(u) for f in (np.sqrt, np.cbrt, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.reciprocal)]
[f(u) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh, np.arctanh)]
np.arcsinh(x), np.arccosh(1 + u), np.deg2rad(x), np.degrees(x), np.fabs(k), np.conj(x), x.conj(), np.sinc(x), np.i0(x)
[f(3 * x) for f in (np.floor, np.ceil, np.trunc, np.rint, np.sign, np.signbit, np.modf, np.round)], np.floor(k)
[f(x, y) for f in (np.maximum, np.minimum, np.hypot, np.arctan2, np.copysign, np.fmod, np.logaddexp, np.logaddexp2)]
np.fmax(n, y), np.fmin(y, n), np.heaviside(k, u), np.ldexp(x, k), np.float_power(k, 2), np.logaddexp(0, x)
np.maximum(x, 0), np.maximum(0.0, x), np.maximum(k, 0), np.maximum(n, 0), np.minimum(x, 0), np.logaddexp(x, -np.inf)
x < y, x <= 0, x > v, 1 >= x, k == 1, k != i[:, None], np.isnan(n), np.isinf(1 / k), np.isfinite(n), np.isnan(k)
b, c = x > 0, y > 0; b & c, b | c, b ^ c, ~b, b + c, b * c, b * x, b + 1, b < c, np.maximum(b, c), b / 2, abs(b)
np.logical_and(k, x), np.logical_or(k, 0), np.logical_xor(k, x > 0), np.logical_not(k)
k & 3, k | 1, k ^ 5, ~k, k << 2, k >> 1, k // 3, k % 3, k / 2, k * 0.5, np.exp(k), np.fmod(k, 3)
np.gcd(k, 6), np.lcm(k, 6), np.frexp(x), np.nextafter(x, y), np.spacing(x) < 1e-5, np.polyder(v, 2)
np.add(x, y, out=y), np.divide(x, k, out=np.ones_like(x), where=k != 0), np.multiply(k, 2, dtype=float)
np.log(x, out=y, where=x > 0); np.add(k, 0.5, out=k, casting="unsafe"); np.less(x, 0, dtype=bool), y, k
np.add.reduce(x), np.multiply.reduce(x, 1), np.maximum.reduce(t, (0, 2), keepdims=True), np.fmin.reduce(n, None)
np.logaddexp.reduce(t, -1), np.logaddexp.reduce(x, None, keepdims=True), np.hypot.reduce(t, 2), np.logaddexp2.reduce(x)
np.logical_or.reduce(k, 1), np.logical_xor.reduce(k > 0), np.bitwise_and.reduce(k), np.logaddexp.reduce(x[:, :0], 1)
np.logaddexp.reduce(x, 1, where=k > 0, initial=0.5), np.hypot.reduce(x[:, :0], 1)
[f.accumulate(t, 2) for f in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp, np.logical_and)]
np.add.reduceat(t, [0, 2, 2, 1, 4], 2), np.maximum.reduceat(x, [0, 3])
np.subtract.outer(x[:, 0], v), np.multiply.outer(x, [1, 2]), np.less.outer(v, v)
np.add.at(v, i, x[:, 0]); np.subtract.at(y, (slice(None), [0, 0, -1]), 1); np.add.at(x, (i, k[:, 0]), u[:, 0]); v, x, y
np.maximum.at(w, i, x[:, :3]); np.minimum.at(v, k, y); np.add.at(u, 1, 2); w, v, u
# other functions of each element
np.where(x > 0, x, y), np.where(k, 1, 0), np.where([True, False] * 2, x, 0.5), np.where(x > 0, np.sqrt(x), 0)
np.where(np.isnan(n), 0, (x - n) ** 2), np.select([x > 1, x > 0], [x, y], -1), np.piecewise(x, [x < 0, x < -1], [1, 2, 3])
np.choose(i, [x[:, 0], 1, y[:, 1], 3]), np.choose(k, [x, y], mode="clip"), np.choose(k, [x, y, 2], mode="wrap")
np.clip(x, -0.5, 0.5), x.clip(0), np.clip(x, None, y), x.clip(max=1), np.clip(x, min=-u, max=u), np.clip(0.3, x, 1)
np.round(x, 1), x.round(), np.around(k * 7, -1), np.nan_to_num(n), np.nan_to_num(x / k, posinf=1, neginf=-1)
np.isclose(x, y, atol=0.5), np.allclose(x, x), np.array_equal(n, n), np.array_equal(n, n, True), np.isin(k, [1, -2])
x.astype(int), k.astype(float), k.astype(bool), x.astype(float, copy=False), x.astype(float), x.real, x.imag
np.isposinf(1 / k), np.isneginf(-1 / k), np.isreal(x), np.angle(x), np.copy(x), x.copy()
# reductions
[f(t, axis) for f in (np.sum, np.prod, np.mean, np.max, np.min, np.var, np.std, np.ptp) for axis in (None, 0, -1, (0, 2))]
[f(t, 1, keepdims=True) for f in (np.sum, np.mean, np.amax, np.argmax, np.argmin, np.any, np.all, np.count_nonzero)]
x.sum(), x.sum(()), x.sum().sum(0), x.mean(1), x.std(0, ddof=1), np.var(x, correction=1), x.argmax(), x.argmin(keepdims=True)
k.sum(0), k.mean(1), k.var(), k.max(1), k.argmax(1), (k > 0).sum(), (k > 0).mean(0), k.sum(dtype=float), (k > 0).max(1)
x.sum(1, where=k > 0, initial=2), x.prod(0, where=[True, False] * 2), x.max(1, where=k > 0, initial=-3), x.min(initial=0)
x.mean(where=k > 0), x.var(0, where=y > -1), np.all(k, 1, where=x > 0), np.std(x, 1, mean=x.mean(1, keepdims=True))
e = x[:, :0]; e.sum(1), e.prod(1), e.max(1, initial=1), e.max(0), e.any(1), e.all(), e.mean(1), e.mean(0), e.cumsum(1)
[f(n, axis) for f in (np.nansum, np.nanprod, np.nanmean, np.nanmax, np.nanmin, np.nanvar) for axis in (None, 1)]
np.nanstd(n, 0, ddof=1), np.nanargmax(n, 1), np.nanargmin(n), np.nancumsum(n, 1), np.nancumprod(n), np.nanmedian(n, 1)
[f(n[:, 1:2], 1) for f in (np.nanmean, np.nanmax, np.nanvar, np.nanmedian, np.nansum)], n.argmax(1), n.max(1)
np.average(x), np.average(x, 1, u), np.average(t, 1, [1, 2, 3], True, keepdims=True), np.average(x, 0, returned=True)
np.median(x), np.median(t, 1), np.median(t, (0, 2), keepdims=True), np.median(k, 1), np.median(n[:, :2], 1)
np.quantile(x, 0.3), np.quantile(t, [0, 0.6, 1], -1), np.percentile(x, [[10, 80]], 0, keepdims=True), np.quantile(x, u[0])
[np.quantile(x, [0.1, 0.6], 1, method=m) for m in ("lower", "higher", "nearest", "midpoint", "hazen", "weibull")]
np.nanquantile(n, [0.2, 0.7], 0), np.nanpercentile(n, 40), np.quantile(x, 0.4, method="median_unbiased")
np.cov(x), np.cov(x, y, rowvar=False), np.cov(x[:, 0]), np.cov(x[:, 0], y[:, 0], bias=True), np.corrcoef(x.T)
np.cov(x, fweights=[1, 2, 1, 3], aweights=u[0]), np.corrcoef(x[:, 0], y[:, 0]), np.cov(x[:1], rowvar=False, ddof=0)
# calculus
x.cumsum(), x.cumsum(0), np.cumsum(t, -1), t.cumprod(2), np.cumprod(k, 1), np.cumsum(k > 0, 1), np.cumprod(x * k, 1)
np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(v, include_initial=True)
np.diff(x), np.diff(t, 2), np.diff(x, axis=0, prepend=0), np.diff(x, append=y), np.diff(k > 0), np.ediff1d(x, 1, v)
np.gradient(x), np.gradient(t, 0.5, axis=2, edge_order=2), np.gradient(k, 2, [0, 1, 3, 7]), np.gradient(v[:2])
np.gradient(t, [0, 1, 3], axis=1, edge_order=2), np.gradient(x, u[0].cumsum(), axis=-1, edge_order=2)
np.trapezoid(x), np.trapezoid(t, dx=0.1, axis=1), np.trapezoid(x, v), np.trapezoid(x, u, axis=0), np.trapezoid([1, 2], v[:2])
np.interp(x, [-1, 0, 0.5, 1], v), np.interp([0.5, 1.2], u[0].cumsum(), v, -1, 2), np.interp(n, [0, 1], [1, 3])
np.interp(3 * x, [0, 2, 1, 2.5], v, period=3), np.interp(x, [0], [2]), np.interp(k, [-1, 1, 1], [0, 1, 5])
np.polyval([1, 2, 3], x), np.polyval(v, x), np.polyval(v, 2.0), np.polynomial.polynomial.polyval(x, [1, 2]), np.unwrap(4 * x)
np.vander(v), np.vander(x[:, 0], 3, increasing=True), np.polyfit(x[:, 0], y, 2), np.polyfit(np.arange(4), v, 1, w=u[0])
[f(v, q, m) for f in (np.convolve, np.correlate) for q in (x[0, :2], [1, 2, 3], t.ravel()[:6]) for m in ("full", "same", "valid")]
# products
x @ w, x @ v, v @ w, v @ v, x @ y.T, x.T @ y, a @ a, a @ w, w.T @ a, a @ v, v @ a, a[:, None] @ a[:2], a[:1] @ a, k @ k.T
x[:, :0] @ w[:0], (x > 0) @ (w > 0), x @ np.ones((4, 2)), np.eye(4)[:2] @ x.T, x @ [1, 2, 3, 4], x[:1] @ a[:1], x @ a[:1]
np.dot(x, w), x.dot(v), np.dot(2, x), np.dot(a, a[:2]), np.inner(x, y), np.outer(x[:, 0], v), np.vdot(x, y)
np.tensordot(a, a[0]), np.tensordot(x, w, 1), np.tensordot(a, x, ([0, 2], [0, 1])), np.tensordot(v, w, 0)
np.vecdot(x, y), np.vecdot(x, y, axis=0, keepdims=True), np.matvec(a, x), np.matvec(w.T, x), np.vecmat(x, a)
np.kron(x, w), np.kron(v, np.eye(2)), np.cross(x[:, :3], w[0]), np.cross(t, t**2, axis=1), la.multi_dot([x, w, w.T, v])
np.einsum("bi,ij->bj", x, w), np.einsum("bij,bjk", a, a), np.einsum("...ij,...j->...i", a, x), np.einsum("bi,bi->b", x, y)
np.einsum("bii->b", a), np.einsum("ij->", x), np.einsum("bij->jbi", t), np.einsum("bi,bj->bij", x, y), np.einsum("ii", a[0])
np.einsum("bi,bij,bj,k->bk", x, a, y, v, optimize=True), np.einsum(x, [0, 1], w, [1, 2], [2, 0]), np.einsum(",b...", 2, t)
np.einsum("bi,bi->b", x[:, :1], y), np.einsum("...i,...i", a, x[:1]), np.einsum("iii->i", a[:4]), np.einsum("bi,ci", k > 0, x)
np.trace(a, 0, 1, 2), a.trace(1), la.trace(a), np.diag(v), np.diag(v, -1), np.diag(x, 1), np.diagflat(w[:2], 2)
np.diagonal(t, -1, 2, 1), la.diagonal(a, offset=5), np.tril(a), np.triu(x, 1), np.tril(v, -1), np.triu(k > 0)
# views
x.reshape(-1), x.reshape(2, -1), np.reshape(t, (-1, 5)), x.reshape(4, -1, order="F"), x.T.reshape(-1), x[:, ::2].reshape(-1)
x.ravel(), x.T.ravel(), x.T.ravel("F"), x[:, 0].ravel(), x.flatten(), x[:, :2].reshape(-1), x.reshape(-1, copy=True)
t.T, t.mT, t.transpose(0, 2, 1), t.transpose((1, 0, 2)), t.swapaxes(0, -1), np.moveaxis(t, (0, 1), (2, 0)), np.rollaxis(t, 2)
x[:, None].squeeze(), np.expand_dims(x, (0, -1)), np.atleast_1d(x.sum()), np.atleast_2d(v, x), np.atleast_3d(x), x.view()
np.flip(t), np.flip(t, 1), np.fliplr(x), np.flipud(x), [np.rot90(t, turns, (1, 2)) for turns in range(4)]
np.broadcast_to(x[:, None], (len(x), 2, 4)), windows(x, 2, 1), windows(t, (2, 3), (1, 2)), windows(x, (2, 2))
[each.copy() for each in np.broadcast_arrays(x[:, :1], v, 2)], np.meshgrid(v, x[:, 0]), np.meshgrid(v, [1, 2], indexing="ij")
# joining and splitting
np.concatenate([x, y]), np.concatenate([x, k, x[:, :0], np.ones((len(x), 1))], -1), np.concatenate([x, v], None)
np.stack([x, y]), np.stack([x, y], -1), np.stack([x.sum(), 1.0]), np.stack([x]), np.concatenate(t), np.append(x, 1)
np.hstack([x, y]), np.hstack([v, 1]), np.vstack([x, v]), np.dstack([x, y]), np.column_stack([x[:, 0], y]), np.block([[x, y], [v, v]])
np.split(x, 2, 1), np.split(t, [1, 4], -1), np.array_split(x, 3), np.hsplit(x, 2), np.dsplit(t, [2]), np.unstack(x, axis=1)
np.tile(x, 2), np.tile(v, (2, 1, 2)), np.tile(x, 1), np.repeat(x, 2), x.repeat(3, 0), np.repeat(x, [1, 0, 2, 1], 1), np.tile(x, 0)
np.roll(x, 1), np.roll(t, (1, -2), (1, 2)), np.roll(x, 0, 0), np.roll(x, i[0], 1), np.resize(x, (3, 9)), np.roll(x[:, :0], 1, 1)
np.delete(x, 1, 1), np.delete(x, slice(3)), np.insert(x, 0, 1, 1), np.insert(x, [1, 1], y[:, :2], 1), np.insert(x, 2, y[:, 0], 1)
np.pad(x, 1), np.pad(x, 0), np.pad(x, ((0, 0), (2, 1)), constant_values=(1, 2)), np.pad(x, {1: 2}, constant_values=v[0])
[np.pad(x, q, m) for m in ("edge", "wrap", "reflect", "symmetric") for q in (1, ((0, 0), (2, 9)))]
[np.pad(x, (1, 2), m) for m in ("mean", "maximum", "minimum", "median", "linear_ramp")], np.pad(v, 1, "mean", stat_length=2)
np.pad(x, 2, "reflect", reflect_type="odd"), np.pad(v, 2, "symmetric", reflect_type="odd"), np.pad(v, 2, "linear_ramp", end_values=(1, 2))
# indexing
x[0], x[:, -1], x[1, 2], x[1, 2, ...], x[::-1, 1::2], x[3:1], t[..., None, 2], x[()], x[-9:9], [*x[:2]]
x[:, [0, -1, 0]], x[[1, 1]], x[np.arange(len(x)), i], x[np.arange(len(x))[:, None], k], w[i], w[k], w[k, 1], x[:, i[0]]
t[[0, 1], :, [1, 2]], t[:, [0, 1], [1, 2]], t[0, :, [1, 2]], t[:, [[0], [1]], ..., [1, 2]], t[:, None, [0, 1]], x[:, []]
x[:, [True, False, True, False]], t[:, np.eye(3, 5, dtype=bool)], x[True], x[:, False], x[np.ix_([0, 1], [2, 3])]
np.take(x, [0, 7]), x.take(i, 1), np.take(x, 1, 0), np.take(v[:3], k, mode="wrap"), x.take([9, -9], -1, mode="clip")
np.take_along_axis(x, k, 1), np.take_along_axis(x, i[:, None]), np.take_along_axis(t, t.argsort(1), 1), np.take_along_axis(x, i, None)
a[np.ix_(i, [0, 1])], np.ravel_multi_index((i, k[:, 0]), (4, 3), "wrap")
d = np.einsum("bii->bi", a); d += x; r = y[:, i[0]]; y *= 2; r += 1; a, y, r
np.compress([0, 1, 1], x, 1), np.unravel_index(x.argmax(), x.shape), np.asarray(np.eye(4), like=x)[i]
x[0] = 1; x[:, 1] = y[:, 0]; x[1:] = x[:-1]; x[..., ::-1] += x; y[2, 3] = x.sum(); k[:] = 2.5 * u; x, y, k
x[:, [0, 0, 1]] = y[:, :3]; y[np.arange(len(y)), i] = 0; w[i] = u[:, :3]; v[k] = u; x, y, w, v
x[x > 0] = 0; y[y[:, 0] > 0] = v; u[:, v > 0] = 2; t[i > 1, 1] = 1; a[i > 1, :, 0] = v; x, y, u, t, a
x[:, [0, 0]] += 1; y[:, [True, False] * 2] = u[:, :2]; t[[0, 1], :, [1, 2]] = w[:2]; x, y, t
b = x.T[1:]; c = b[::2].T; c *= y[:, :2]; d = x.reshape(-1); d[::3] = 1; e = x[:, 0].copy(); x += 1; x, b, c, d, e
s = x.sum(); r = s; s += 1; q = x[0, 0]; z = x[0, 1, ...]; z += 1; x[0, 0] = 9; x @= a[0]; s, r, q, z, x
d = np.diagonal(a, 0, 1, 2); b = np.broadcast_to(v, (2, 4)); a *= 2; v += 1; d + 0, b + 0
np.put_along_axis(x, k, y, 1); np.put(u, [0, 5, 0], [1, 2]); np.putmask(y, k > 0, v); np.fill_diagonal(w, 2); x, y, u, w
np.copyto(x, y, where=k > 0); u.fill(2); np.fill_diagonal(a[0], v); y.sort(); np.sum(x, 0, out=v); x, u, a, y, v
# creation
np.zeros_like(x), np.ones_like(k), np.full_like(x, v), np.full_like(k, 2.5), np.zeros_like(x, bool, shape=3), np.empty_like(x)[:0]
z = np.zeros((len(x), 2), like=x); z[:, 0] = x[:, 1]; z, np.ones(3, int, like=x), np.full(2, 1.5, like=x), np.eye(2, like=x)
np.array([x[:, 0], y[:, 1]], like=x), np.asarray(x, like=x), np.array([[v[0], 1], [0, v[1]]], like=x), np.arange(3, like=x)
np.linspace(x[:, 0], 1, 3), np.linspace(0, v[0], 4, False, True), np.linspace(x, y, 2, axis=-1), np.logspace(v, 1, 3), np.geomspace(u, 2, 3)
np.shape(x), np.ndim(x), np.size(x, 1), x.size, len(x), np.result_type(x, 1) == float, np.iscomplexobj(x), np.triu_indices_from(w)
# sorting
np.sort(x), np.sort(t, 0), np.sort(x, None), np.sort(n), x.argsort(0), np.argsort(k, stable=True), np.sort(n, descending=True)
np.partition(x, 1)[:, 1], np.argpartition(x, -1)[:, -1], np.lexsort((x[:, 0], i)), np.argsort(k, stable=True, descending=True)
np.searchsorted([-1, 0, 0, 2], k), np.searchsorted(np.sort(v), n, "right"), np.searchsorted(v, x, sorter=v.argsort())
np.digitize(x, [-1, 0, 1]), np.digitize(k, [2, 0], True), np.digitize(x, np.sort(v)), np.searchsorted(np.sort(n[0]), n)
np.bincount(i, minlength=4), np.bincount(i, x[:, 0], 6), np.bincount([0, 2, 2, 5], v)
np.histogram(x, 3, (-1, 1), weights=u), np.histogram(x, [-1, 0, 2], density=True), np.histogram(x, 4)
# complex values
z, c = x + 1j * y, u - 2j; z + c, 1 - z, z * c, z * u, z / c, 1 / z, z / u, -z, z.conj(), z**2, z**-3, z**c, u**1j, z**0.5
z = x + 1j * y; [f(z) for f in (abs, np.angle, np.exp, np.expm1, np.log, np.log10, np.sqrt, np.sign, np.square, np.isnan)]
z = x + 1j * y; [f(z) for f in (np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.isfinite)], z == z[0], np.exp(1j * x)
z = x + 1j * y; z.sum(1), z.mean(), z.prod(0), z.var(1), z.cumsum(1), z.cumprod(1), la.norm(z), np.cov(z), np.trace(z)
z = x + 1j * y; z @ w, w.T @ z.T, z @ z.conj().T, np.vdot(z, z), np.einsum("bi,ci->bc", z, z), np.outer(z[0], v), np.diff(z)
z = x + 1j * y; z.T, z[:, [0, 0]], np.stack([z, x]), np.pad(z, 1, "wrap"), np.where(k > 0, z, 0), np.tile(z, 2), np.tril(z)
z = np.zeros_like(x, complex); r = z.real; z[:, :2] = x[:, 2:] * 1j; z += y; z.imag *= 2; z[k > 0] = 1j; z[0] *= 1j; z, r
z = a + 1j * a.mT; la.solve(z, v), la.inv(z), la.solve(a, z), la.det(z[:, :2, :2]), x.astype(complex), np.full_like(z, 1j)
# Fourier transforms
[f(t) for f in (fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft, fft.fftshift, fft.ifftshift)]
[f(x + 1j * y, size, 1, m) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft) for size, m in ((3, "ortho"), (6, "forward"))]
[f(t) for f in (fft.fft2, fft.ifft2, fft.rfft2, fft.irfft2, fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn)]
fft.irfftn(fft.rfftn(t, (4, -1), (2, 1)), (4, 3), (2, 1)), fft.fft(k, axis=0), fft.fftshift(x, 1), fft.rfft(x, 1)
[fft.irfft(fft.rfft(x, size) ** 2, size) for size in (131, 256, 262, 135)], fft.ifft(x + 1j * y, 137)
# linear algebra
la.norm(x), la.norm(t), [la.norm(x, q, 1) for q in (None, 0, 1, 3, -1, np.inf, -np.inf)], la.vector_norm(t, axis=(1, 2), ord=1)
[la.norm(t, q, (2, 1), True) for q in ("fro", "nuc", 1, -1, 2, -2, np.inf)], la.matrix_norm(t), la.norm(k, axis=0)
la.solve(a, v), la.solve(a, x[..., None]), la.solve(a[0], x.T), la.solve(np.eye(4) + 1, a), la.inv(a)
[la.det(a[:, :size, :size] / 5) for size in range(5)], la.slogdet(a - 5), [la.matrix_power(a / 5, q) for q in (-2, 0, 1, 5)]
la.cholesky(a), la.cholesky(a, upper=True), la.eigvalsh(a), la.eigh(a).eigenvectors ** 2, la.eigh(a, "U")[1] ** 2
[abs(each) for m in (t, t.mT) for each in la.svd(m, False)], la.svdvals(a), la.qr(t.mT), la.cond(a), la.cond(a, 1)
la.pinv(t), la.pinv(w), la.lstsq(w, x.T), la.lstsq(w.T, v[:3]), la.matrix_rank(t)
# SciPy
[f(x) for f in (special.erf, special.erfc, special.erfcx, special.expit, special.log_expit, special.ndtr, special.log_ndtr)]
[f(u) for f in (special.logit, special.erfinv, special.erfcinv, special.ndtri, special.entr, special.exp1, special.expi)]
[f(3 * u) for f in (special.gamma, special.gammaln, special.loggamma, special.digamma, special.y0, special.k0, special.k1e)]
[f(x) for f in (special.j0, special.j1, special.i0, special.i1, special.i0e, special.i1e, special.exprel, special.dawsn)]
[f(u, y**2) for f in (special.xlogy, special.xlog1py, special.rel_entr, special.kl_div, special.betaln, special.boxcox)]
special.huber(u, x), special.pseudo_huber(u, x), special.beta(u, 2), special.jv(2, x), special.gammainc(2, u), special.softplus(x)
[f(3, x) for f in (special.eval_legendre, special.eval_chebyt, special.eval_hermite, special.eval_laguerre)]
special.eval_chebyu(np.arange(3), x[..., None]), special.xlogy(k * 0, u * 0), special.cosm1(x), special.exp10(u)
"""

CASES = [Program(line) for line in _TABLE.splitlines() if line and not line.startswith("#")]
