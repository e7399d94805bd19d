"""NumPy programs as plain functions of arrays, and a generator of random ones."""

import functools
import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

# What a program may read, by name. The rows are on the first axis of all but the parameters.
INPUTS = {
    "x": lambda rng, rows: rng.normal(size=(rows, 4)),
    "y": lambda rng, rows: rng.normal(size=(rows, 4)),
    "u": lambda rng, rows: rng.uniform(0.1, 0.9, (rows, 4)),
    "t": lambda rng, rows: rng.normal(size=(rows, 3, 5)),
    "a": lambda rng, rows: rng.normal(size=(rows, 4, 4)) / 2 + np.diag([3, 5, 7, 9]),
    "n": lambda rng, rows: np.where(
        (np.arange(rows)[:, None] + np.arange(4)) % 3 == 1, np.nan, rng.normal(size=(rows, 4))
    ),
    "i": lambda rng, rows: rng.integers(0, 4, rows),
    "k": lambda rng, rows: rng.integers(-4, 4, (rows, 4)),
    "w": lambda rng, rows: rng.normal(size=(4, 3)),
    "v": lambda rng, rows: rng.normal(size=4),
}
PARAMETERS = ("w", "v")
_GLOBALS = {"np": np, "la": np.linalg, "fft": np.fft, "special": special, "windows": sliding_window_view}


def flattened(result):
    if isinstance(result, tuple | list):
        return [array for item in result for array in flattened(item)]
    return [result if hasattr(result, "shape") else np.asarray(result)]


@dataclass(frozen=True)
class Program:
    """Statements that end in an expression. It is called with `inputs(...)`, by name, and never changes them."""

    source: str

    @functools.cached_property
    def names(self):
        return [name for name in INPUTS if re.search(rf"(?<![\w.'\"]){name}(?![\w'\"=])", self.source)]

    @functools.cached_property
    def function(self):
        return self.written_in(_GLOBALS)

    def written_in(self, modules):
        *statements, last = re.split(r"; |\n", self.source)
        text = "\n    ".join([f"def program({', '.join(self.names)}):", *statements, f"return {last}"])
        exec(text, scope := dict(modules))
        return scope["program"]

    def inputs(self, rows=5, seed=0):
        rng = np.random.default_rng(seed)
        return {name: INPUTS[name](rng, rows) for name in self.names}

    def __call__(self, **arrays):
        """A list of real arrays. A complex result gives its two parts."""
        with warnings.catch_warnings(action="ignore"):
            results = flattened(self.function(**{name: array.copy() for name, array in arrays.items()}))
        return [part for each in results for part in ((each.real, each.imag) if each.dtype.kind == "c" else (each,))]


_UNARY = ["np.tanh({})", "np.sin({})", "np.exp(-{} ** 2)", "np.sqrt({} ** 2 + 1)", "-{}", "{} * 0.7", "1.5 - {}"]
_UNARY += ["special.expit({})", "np.log1p(np.square({}))", "np.maximum({}, 0.123)", "np.clip({}, -0.613, 0.817)"]
_BINARY = ["{} + {}", "{} - {}", "np.tanh({} * {})", "{} / (2 + np.cos({}))", "np.logaddexp({}, {})"]
_BINARY += ["np.where({0} > 0.217, {0}, {1})", "np.hypot({}, 2 + np.sin({}))", "np.arctan2({}, 2 + np.sin({}))"]
_UPDATES = ["{} = {}", "{} += {}", "{} -= {}", "{} *= np.cos({})"]


class _Writer:
    """Proposes statements. Each runs on real arrays at once, and stays only if NumPy accepts it."""

    def __init__(self, seed, rows):
        self.random, self.rows = random.Random(seed), rows
        rng = np.random.default_rng(seed)
        self.scope = _GLOBALS | {name: make(rng, rows) for name, make in INPUTS.items()}
        self.names, self.lines = self.random.sample(["x", "y", "t", "w", "v"], 3), []

    def pick(self, *options):
        return self.random.choice(options)

    def name(self):
        return self.pick(*self.names, *self.names[-2:] * 2)

    def axis(self, name):
        ndim = max(self.scope[name].ndim, 1)
        return self.random.randrange(-ndim, ndim)

    def entry(self, size, picks):
        def place():
            return self.random.randrange(-size, size) if size else 0

        if picks and self.random.random() < 0.6:
            mask = [self.random.random() < 0.6 for _ in range(size)]
            listed = ([place(), place()], [[place()], [place()]], [place()] * 2, mask, f"np.arange({size})")
            return str(self.pick(*listed, f"i % {size or 1}", f"k[:, :2] % {size or 1} - {size}"))
        ranges = (f"{place()}:", f":{place()}", "::-1", "::2", f"{place()}::-2", f"{place()}:{place()}")
        return self.pick(":", ":", ":", str(place()), str(place()), *ranges)

    def index(self, name, picks):
        entries = [self.entry(size, picks) for size in self.scope[name].shape]
        if self.random.random() < 0.3:
            place = self.random.randint(0, len(entries))
            entries[place : place + self.pick(0, 1)] = ["..."]
        if self.random.random() < 0.2:
            entries.insert(self.random.randint(0, len(entries)), "None")
        return f"{name}[{', '.join(entries) or '...'}]"

    def view(self, a):
        size = self.pick(1, 2, 3, self.rows)
        shape = self.pick("-1", f"-1, {size}", f"{size}, -1", f"len({a}), 1, -1")
        moved = f"np.moveaxis({a}, {self.axis(a)}, {self.axis(a)})"
        others = (f"{a}.T", moved, f"{a}.ravel()", f"{a}.squeeze()", f"np.flip({a}, {self.axis(a)})")
        return self.pick(*[self.index(a, False)] * 3, f"{a}.reshape({shape})", *others)

    def computed(self, a, b):
        axis, size = self.axis(a), self.pick(1, 3, self.rows)
        reduction = self.pick("sum", "mean", "var", "max", "min")
        return self.pick(
            *[self.pick(*_UNARY).format(a)] * 2,
            *[self.pick(*_BINARY).format(a, self.pick(b, f"{b}[..., None]", f"{b}.T"))] * 8,
            *[f"{a}.{reduction}({self.pick(axis, axis, None)}, keepdims={self.pick(True, False)})"] * 3,
            *[self.index(a, True)] * 4,
            *[f"np.tanh({a} @ {self.pick(b, f'{b}.T', f'{b}.mT', 'w')})"] * 4,
            f"np.tanh(np.einsum('{self.pick('...i,...i', 'i...,i...', '...i,...j->...ji', 'ij,kj->ki')}', {a}, {b}))",
            f"np.{self.pick('concatenate', 'stack')}([{a}, {self.pick(b, f'np.cos({a})')}], {axis})",
            f"np.{self.pick('cumsum', 'sort')}({a}, {axis})",
            f"np.{self.pick('cumprod', 'prod')}(np.sin({a}), {axis})",
            f"np.{self.pick('roll', 'repeat', 'diff')}({a}, {self.pick(1, 2)}, {axis})",
            f"np.pad({a}, (1, {self.pick(0, 2)}), '{self.pick('constant', 'edge', 'wrap', 'reflect')}')",
            f"fft.{self.pick('fft', 'rfft', 'ifft')}({a}, axis={axis}, norm='ortho').{self.pick('real', 'imag')}",
            f"np.{self.pick('zeros', 'ones')}_like({a}, shape=({size}, {self.pick(0, 1, 4)}))",
        )

    def update(self, a, b):
        target = self.index(a, self.random.random() < 0.4)
        value = self.pick("0.37", b, self.index(b, False), self.index(a, False), f"np.flip({target})", f"{b}.sum()")
        added = f"np.add.at({a}, np.s_{target.removeprefix(a)}, np.full_like({target}, {value}))"
        others = (added, f"{a}[{a} > 0.311] = 0.2", f"np.sin({b}, out={a})", f"{a} += {value}")
        return self.pick(*[self.pick(*_UPDATES).format(target, value)] * 6, *others)

    def attempt(self):
        a, b, new, chance = self.name(), self.name(), f"h{len(self.lines)}", self.random.random()
        if chance < 0.35:
            line, new = self.update(a, b) if self.scope[a].ndim else "pass", None
        elif chance < 0.55:
            line = f"{new} = {self.view(a)}"
        else:  # NumPy's choice of a result's order in memory is not part of its contract
            line = f"{new} = ({self.computed(a, b)}).copy()"
        try:
            with warnings.catch_warnings(action="error"):
                exec(line, self.scope)
        except ValueError, IndexError, TypeError, AttributeError, RuntimeWarning:
            return
        if new is None or (self.scope[new].size <= 500 and self.scope[new].ndim <= 5):
            self.lines.append(line)
            self.names += [new] if new else []


def random_program(seed, rows=5, length=12):
    """It holds for inputs of this many `rows`, and returns every array that it names."""
    writer = _Writer(seed, rows)
    while len(writer.lines) < length:
        writer.attempt()
    return Program("\n".join([*writer.lines, ", ".join(writer.names)]))
