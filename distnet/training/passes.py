"""Forward and backward over this rank's rows of a batch, into the strategy's buffers."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from ..compile import place
from ..compile.lowering import Hooks
from ..compile.lowering.products import multiply
from ..compile.program import Program
from ..compile.rows import PARTIAL
from ..core.running import Request, Runner, Traced
from ..core.tracing import Mode, ModelTrace, Rows, is_eager
from ..costs.cost import Cost
from ..data.dataset import Dataset
from ..data.feed import Part
from ..distributed.strategies import Strategy
from ..distributed.strategies.strategy import LOSS, WEIGHT
from ..kernels.lookup import take_rows
from ..kernels.randomness import derive_key
from ..kernels.runtime.tape import Tape
from ..tensor import primitives as p
from ..tensor.graph import FLOAT64, Node
from .non_finite import first_maker
from .profile import Profile

_MOST_PASSES = 32
_TRAINING = Mode(training=True, updates_buffers=True)


class _Pass:
    """The program for one share of one shape of batch. Its outputs are the sums, the gradients and the buffers."""

    def __init__(self, owner: Passes, traced: Traced, dataset: Dataset, part: Part, is_first: bool, is_last: bool):
        strategy, runner, compiled = owner.strategy, owner.runner, traced.compiled
        communicator, slots, own = strategy.communicator, strategy.layout.slots, len(part.numbers)
        sums = [strategy.status[LOSS, ...], strategy.status[WEIGHT, ...], *map(owner.term, traced.form)]
        destinations = [*sums, *(slot.view(strategy.gradient) for slot in slots)]
        given = compiled.state | owner.weights | runner.place.inputs
        given |= {(place.PARTIAL, number): array for number, array in enumerate(destinations)}
        offset = runner.place.inputs[place.OFFSET, 0].reshape(1)
        self.factors = strategy.factors_for(part.rows, offset, not dataset.is_local) if is_first and is_last else None

        def takes_product(output: int, node: Node, left: np.ndarray, right: np.ndarray) -> bool:
            if not (self.factors and len(sums) <= output < len(destinations) and node.ndim == 2):
                return False
            parameter, depth = slots[output - len(sums)].array, compiled.graph[output].inputs[0].shape[1]
            write = partial(multiply, node.setting)
            return self.factors.offer(parameter, left.T, right, depth, node.setting.densities[0], write)

        with strategy.overlapping() as on_gradient:

            def on_output(output: int) -> bool:
                if on_gradient and is_last and len(sums) <= output < len(destinations):
                    on_gradient(id(slots[output - len(sums)].array))
                return output == 0  # the loss ends the forward pass

            graph = compiled.for_share((own,) if communicator.size > 1 else None)
            places = [*destinations, *(None for _ in traced.buffers)]
            hooks = Hooks(communicator.sum_in_place, takes_product)
            self.program = Program(graph, runner.workspace, given, places, hooks, on_output)
        if self.factors and self.factors.pairs:
            self.factors.record(runner.workspace)
        else:
            self.factors = None
        self._numbers, self._gather, self._tables = np.zeros(own, np.int64), Tape(runner.workspace), part.arrays
        with self._gather.recording(run=False):
            for number, table in enumerate(part.arrays if part.is_table else ()):
                if (target := self.program.inputs.get((place.DATA, 0, number))) is not None:
                    take_rows(table, self._numbers, target)

    def load(self, part: Part) -> None:
        if part.is_table:
            self._numbers[:] = part.numbers
            self._gather.replay()
        elif len(self._numbers):
            self.program.load(part.arrays)


class Passes:
    def __init__(self, cost: Cost, strategy: Strategy, profile: Profile, seed: int, bfloat16: bool) -> None:
        self._cost, self.strategy, self._profile = cost, strategy, profile
        with cost.runner() as checked:  # the checks before training have run any opaque layers
            self.runner = Runner(bfloat16, checked.notes)
        self.runner.place.set_run(derive_key("layers", seed), strategy.communicator.rank == 0)
        self.weights: dict[Any, np.ndarray] = {}
        self.terms: dict[str, np.ndarray] = {}  # this rank's sums in the last step
        self._arrays: list[int] = []
        self._ready: dict[Any, tuple[Traced, _Pass]] = {}
        self._is_eager = is_eager()

    def term(self, name: str) -> np.ndarray:
        return self.terms.setdefault(name, np.zeros(()))

    def read_weights_from(self, views: dict[str, np.ndarray]) -> None:
        """Those that are left out are read from the model."""
        slots = self.strategy.layout.slots
        self.weights = {(place.STATE, id(slot.array)): views[slot.name] for slot in slots if slot.name in views}
        if (arrays := [len(views), *(id(slot.array) for slot in slots)]) != self._arrays:
            self._arrays = arrays
            self.runner.forget()
        self.look_again()

    def look_again(self) -> None:
        self._ready = {}

    def forget(self) -> None:
        self.runner.forget()
        self.look_again()

    def _request(self, dataset: Dataset, rows: Rows, batch_rows: int, adds: bool) -> Request:
        def build(trace: ModelTrace, data: Any) -> Any:
            found = self._cost.measure_batch(trace, dataset.form, data[0])

            def accumulated(nodes: Sequence[Node], first: int) -> list[Node]:
                earlier = (p.leaf((place.PARTIAL, at), x.shape, x.dtype) for at, x in enumerate(nodes, first))
                return list(map(p.add, earlier, nodes, strict=True))

            sums = accumulated([found.loss, found.weight, *found.terms.values()], 0)
            parameters = [slot.array for slot in self.strategy.layout.slots]
            gradients = trace.gradients([found.loss], [p.literal(1 / batch_rows, FLOAT64)], parameters)
            outputs = (*sums, *(accumulated(gradients, len(sums)) if adds else gradients))
            return [(node, PARTIAL) for node in outputs], tuple(found.terms)

        return self._cost.request([rows], build, _TRAINING)

    def _own_rows(self, dataset: Dataset, part: Part) -> list[np.ndarray]:
        """In the types that were given, which a table may have changed."""
        if not part.is_table:
            return list(part.arrays)
        pairs = zip(part.arrays, dataset.first_row, strict=True)
        return [table[part.numbers].astype(bool if first.dtype == bool else table.dtype) for table, first in pairs]

    def _all_rows(self, dataset: Dataset, part: Part) -> Rows:
        own = self._own_rows(dataset, part) if len(part.numbers) else []
        shares = [arrays for arrays in self.strategy.communicator.all_gather(own) if arrays]
        fullest = max(shares, key=lambda arrays: (len(arrays), arrays[-1].size // len(arrays[-1])))
        # Where only some ranks' rows have masks, the others' weigh 1.
        shape = fullest[-1].shape[1:]
        filled = [[*arrays, np.ones((len(arrays[0]), *shape))][: len(fullest)] for arrays in shares]
        return Rows(part.rows, [np.concatenate(arrays) for arrays in zip(*filled, strict=True)])

    def _prepare(self, key: Any, dataset: Dataset, part: Part, batch_rows: int) -> tuple[Traced, _Pass]:
        own, _, _, is_first, is_last, *_ = key
        rows = self._all_rows(dataset, part) if self._is_eager else Rows(part.rows, self._own_rows(dataset, part))
        form = part.rows, batch_rows, is_first, dataset.form, *((x.shape[1:], x.dtype) for x in rows.arrays)
        traced = self.runner.cached(form) or self.runner.traced(
            form, self._request(dataset, rows, batch_rows, not is_first)
        )
        share = own, is_first, is_last, dataset.is_local, traced.form, part.is_table and tuple(map(id, part.arrays))
        programs = traced.compiled.programs
        if share not in programs:
            if len(programs) >= _MOST_PASSES:
                programs.clear()
            programs[share] = _Pass(self, traced, dataset, part, is_first, is_last)
        if len(self._ready) >= _MOST_PASSES:
            self._ready = {}
        self._ready[key] = traced, programs[share]
        return self._ready[key]

    def run(self, dataset: Dataset, parts: list[Part], batch_rows: int, step: int) -> None:
        where, start = self.runner.place, 0
        where.set_step(step)
        for term in self.terms.values():
            term.fill(0)
        for part in parts:
            own = len(part.numbers)
            where.set_rows(start, part.first_row - start if own else 0)
            start += part.rows
            shapes = None if part.is_table else tuple([(array.shape, array.dtype) for array in part.arrays])
            key = own, part.rows, batch_rows, part is parts[0], part is parts[-1], shapes, dataset.is_local
            ready = None if self._is_eager else self._ready.get(key)
            traced, chosen = ready or self._prepare(key, dataset, part, batch_rows)
            program = chosen.program
            program.set_constants(traced.constants)
            chosen.load(part)
            self.strategy.use(chosen.factors)
            loaded = perf_counter()
            program.tapes[0].replay()
            forwarded = perf_counter()
            program.tapes[1].replay()
            if traced.buffers:
                traced.store_buffers(program.outputs)
            self._profile.note_pass(loaded, forwarded, perf_counter())

    def explain(self, dataset: Dataset, parts: list[Part]) -> str | None:
        """On every rank, after a step that was not finite: the user's line that made it so, if one did."""
        if all(traced.snapshot for traced, _ in self._ready.values()) and not self._is_eager:
            return None
        start, batch_rows = 0, sum(part.rows for part in parts)
        for part in parts:
            request = self._request(dataset, self._all_rows(dataset, part), batch_rows, adds=False)
            self.runner.place.set_rows(start, 0)
            start += part.rows
            if found := self.strategy.communicator.on_first_rank(
                partial(first_maker, self.runner, request), patiently=True
            ):
                return found
        return None
