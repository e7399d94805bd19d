"""Networks of parametric functions: any acyclic graph, a chain, and a chain with a shortcut."""

from dataclasses import dataclass
from typing import Any, Self

from ..core.arguments import instance, whole_number
from ..core.arrays import Batch, members
from ..core.function import Node, ParametricFunction
from ..core.layer import Layer
from ..core.tracing import running
from .affine import Affine
from .merging import Add
from .operations import Value


class Input(Value):
    """Where data enters a graph. Call layers on it, then pass it to `Graph`."""

    def __init__(self) -> None:
        super().__init__()


@dataclass(frozen=True)
class Step:
    """One use of a function. Values are numbered: first the inputs, then one for each step."""

    name: str
    function: ParametricFunction
    sources: tuple[int, ...]
    result: int


class Network(Layer):
    """Runs `steps` in order. Subclasses say what the steps are."""

    is_base, takes_anything = True, True
    input_count = 1
    steps: list[Step]
    results: tuple[int, ...]

    def _connect(self, steps: list[Step], results: tuple[int, ...]) -> None:
        self.steps, self.results = steps, results
        producers = {step.result: step.function for step in steps}
        for step in reversed(steps):
            if isinstance(before := producers.get(step.sources[0]), Affine):
                before.precedes(step.function)

    def children(self) -> dict[str, ParametricFunction]:
        return {step.name: step.function for step in self.steps if step.name}

    def settings(self) -> dict[str, Any]:
        steps = [[step.name, list(step.sources)] for step in self.steps]
        return {"input_count": self.input_count, "steps": steps, "results": list(self.results)}

    def parts(self) -> list[ParametricFunction]:
        return [step.function for step in self.steps]

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parts: list[ParametricFunction]) -> Self:
        network = cls.__new__(cls)
        first = network.input_count = whole_number("input_count", settings["input_count"])
        described = enumerate(zip(settings["steps"], parts, strict=True), first)
        steps = [Step(str(name), part, tuple(sources), result) for result, ((name, sources), part) in described]
        for sources, limit in [
            *((step.sources, step.result) for step in steps),
            (settings["results"], first + len(steps)),
        ]:
            if not sources or any(whole_number("a source", source, least=0) >= limit for source in sources):
                raise ValueError("a step uses a value that does not come before it")
        network._connect(steps, tuple(settings["results"]))
        return network

    def ends_in(self, normalization: str) -> bool | None:
        if super().ends_in(normalization) is None:
            return None
        verdicts: dict[int, bool | None] = dict.fromkeys(range(self.input_count), False)
        for step in self.steps:
            verdict = step.function.ends_in(normalization)
            if verdict is False and normalization in getattr(step.function, "keeps_range", ()):
                before = {verdicts[source] for source in step.sources}
                verdict = before.pop() if len(before) == 1 else None
            verdicts[step.result] = verdict
        return verdicts[self.results[0]]

    def compute(self, x: Batch) -> Batch:
        trace = running()
        if self.input_count > 1 and len(members(x)) != self.input_count:
            raise trace.shape_error(f"a tuple of {self.input_count} arrays", x)
        values = dict(enumerate(x if self.input_count > 1 else (x,)))
        for step in self.steps:
            values[step.result] = trace.call(step.function, _pick(values, step.sources), step.name)
        return _pick(values, self.results)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(type(child).__name__ for child in self.children().values())})"


def _pick(values: dict[int, Batch], numbers: tuple[int, ...]) -> Batch:
    if len(numbers) == 1:
        return values[numbers[0]]
    if any(isinstance(values[number], tuple) for number in numbers):
        raise TypeError("a tuple of arrays cannot be one of several inputs; give each array its own dn.Input()")
    return tuple(values[number] for number in numbers)


def _chain(layers: tuple[Any, ...], owner: str) -> list[Step]:
    layers = tuple(layers[0]) if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers
    if not layers:
        raise ValueError(f"{owner} needs at least one layer")
    for index, layer in enumerate(layers):
        instance(f"layer {index} of {owner}", layer, ParametricFunction, "dn.Dense(4, 2)")
    return [Step(str(index), layer, (index,), index + 1) for index, layer in enumerate(layers)]


class Sequential(Network):
    """Layers in a chain. Their parameters are named by position: `"0.weight"`."""

    def __init__(self, *layers: ParametricFunction) -> None:
        steps = _chain(layers, "Sequential")
        self._connect(steps, (len(steps),))

    @property
    def layers(self) -> tuple[ParametricFunction, ...]:
        return tuple(step.function for step in self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        """A layer, or for a slice a chain that shares these layers."""
        if not isinstance(index, slice):
            return self.layers[index]
        part = Sequential(*self.layers[index])
        if (names := vars(self).get("input_names")) and index.indices(len(self))[0] == 0:
            vars(part)["input_names"] = names | {"targets": {}}
        return part


class Residual(Network):
    """y = layers(x) + x, or layers(x) + shortcut(x) where the layers change the shape."""

    def __init__(self, *layers: ParametricFunction, shortcut: ParametricFunction | None = None) -> None:
        steps = _chain(layers, "Residual")
        body, skipped = len(steps), 0
        if shortcut is not None:
            skipped = body + 1
            steps.append(
                Step("shortcut", instance("shortcut", shortcut, ParametricFunction, "dn.Dense(4, 2)"), (0,), skipped)
            )
        steps.append(Step("", ResidualSum(), (body, skipped), len(steps) + 1))
        self._connect(steps, (len(steps),))


class ResidualSum(Add):
    def compute(self, x: Any) -> Any:
        if x[0].shape != x[1].shape:
            raise running().shape_error("layers that keep their input's shape, or a shortcut= that matches them", x)
        return super().compute(x)

    def __repr__(self) -> str:
        return "Residual"


class Graph(Network):
    """Any acyclic graph. Each function is named by its place in the order of evaluation.

    x = dn.Input()
    hidden = dn.ReLU()(dn.Dense(8, 8)(x))
    model = dn.Graph(x, dn.Dense(8, 2)(dn.Add()(x, hidden)))
    """

    def __init__(self, inputs: Any, outputs: Any) -> None:
        inputs, outputs = (tuple(x) if isinstance(x, list | tuple) else (x,) for x in (inputs, outputs))
        if not inputs or not all(isinstance(x, Input) for x in inputs) or len(set(inputs)) < len(inputs):
            raise TypeError("a Graph's inputs must be one dn.Input(), or a tuple of different ones")
        if not outputs or not all(isinstance(x, Node) for x in outputs):
            raise TypeError("a Graph's outputs must be results of calling layers, as in dn.Dense(4, 2)(x)")
        numbers: dict[Node, int] = {node: number for number, node in enumerate(inputs)}
        names: dict[int, str] = {}
        steps, pending = [], list(reversed(outputs))
        while pending:
            node = pending[-1]
            if node in numbers:
                pending.pop()
            elif node.function is None:
                raise ValueError("an output depends on a dn.Input() that is not among the Graph's inputs")
            elif waiting := [source for source in reversed(node.inputs) if source not in numbers]:
                pending += waiting
            else:
                name, numbers[node] = names.setdefault(id(node.function), str(len(names))), len(numbers)
                steps.append(Step(name, node.function, tuple(numbers[source] for source in node.inputs), numbers[node]))
        self.input_count = len(inputs)
        self._connect(steps, tuple(numbers[node] for node in outputs))
