"""Forward and backward over this rank's rows of a batch, into the strategy's buffers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from ...compile import place
from ...compile.lowering import Hooks
from ...compile.lowering.products import multiply
from ...compile.program import Program, leaves
from ...compile.rows import PARTIAL
from ...core.running import Request, Runner, Traced
from ...core.tracing import Mode, ModelTrace, Rows, is_eager
from ...costs.batches import make_room
from ...costs.cost import Cost
from ...data.parts import Part, Turns, all_rows_of, rows_of
from ...data.sets import DataSets
from ...distributed.strategies import Strategy
from ...distributed.strategies.strategy import LOSS, WEIGHT
from ...kernels.lookup import take_rows
from ...kernels.randomness import derive_key
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace
from ...tensor import primitives as p
from ...tensor.graph import FLOAT64, Node
from ..changes.adoption import adopt_first_ranks_values
from ..changes.reach import Reach
from ..reports.profile import Profile, forward_share
from .first_rank import FirstRanksValues
from .non_finite import first_maker

_MOST_PASSES = 32
_TRAINING = Mode(training=True, updates_buffers=True)


class Gathering:
    """Fills a program's inputs. Rows of a table in memory are picked out by a kernel."""

    def __init__(self, program: Program, parts: Sequence[Part]) -> None:
        self._program, self._tape = program, Tape(Workspace())
        self._numbers = [np.zeros(len(part.numbers), np.int64) for part in parts]
        self.reads_tables = any(part.is_table for part in parts)
        with self._tape.recording(run=False):
            for data_set, part in enumerate(parts):
                for number, table in enumerate(part.arrays if part.is_table else ()):
                    if (target := program.inputs.get((place.DATA, data_set, number))) is not None:
                        take_rows(table, self._numbers[data_set], target)

    def load(self, parts: Sequence[Part]) -> None:
        for data_set, part in enumerate(parts):
            if part.is_table:
                self._numbers[data_set][:] = part.numbers
            elif len(part.numbers):
                self._program.load(part.arrays, data_set)
        self._tape.replay()


class Pass:
    """The program for one share of one shape of batch. Its outputs are the sums, the gradients and the buffers."""

    def __init__(
        self, owner: Passes, traced: Traced, data: DataSets, parts: Sequence[Part], is_first: bool, is_last: bool
    ):
        strategy, runner, compiled = owner.strategy, owner.runner, traced.compiled
        communicator, slots = strategy.communicator, strategy.layout.slots
        own = [len(part.numbers) for part in parts]
        sums = [strategy.status[LOSS, ...], strategy.status[WEIGHT, ...], *map(owner.term, traced.form)]
        destinations = [*sums, *(slot.view(strategy.gradient) for slot in slots)]
        given = compiled.state | owner.weights | runner.place.inputs
        given |= {(place.PARTIAL, number): array for number, array in enumerate(destinations)}
        offset = runner.place.inputs[place.OFFSET, 0].reshape(1)
        is_whole = is_first and is_last and len(parts) == 1
        self.factors = strategy.factors_for(parts[0].rows, offset, not data.sets[0].is_local) if is_whole else None

        def takes_product(output: int, node: Node, left: np.ndarray, right: np.ndarray) -> bool:
            if not (self.factors and node.ndim == 2):
                return False
            parameter, depth = slots[output - len(sums)].array, compiled.graph[output].inputs[0].shape[1]
            write = partial(multiply, node.setting)
            return self.factors.offer(parameter, left.T, right, depth, node.setting.densities[0], write)

        with strategy.overlapping() as on_gradient:

            def on_output(output: int) -> bool:
                if on_gradient and is_last and len(sums) <= output < len(destinations):
                    on_gradient(id(slots[output - len(sums)].array))
                return output == 0  # the loss ends the forward pass

            graph = compiled.for_share(own if communicator.size > 1 else None)
            places = [*destinations, *(None for _ in traced.buffers)]
            offered = [
                at for at, slot in enumerate(slots, len(sums)) if self.factors and self.factors.may_take(slot.array)
            ]
            hooks = Hooks(communicator.sum_in_place, takes_product, offered)
            self.program = Program(graph, runner.workspace, given, places, hooks, on_output)
        self._graph, self._calls_python = graph, compiled.calls_python
        self.forward_share = forward_share(graph) if self.program.begins_in_blocks else 1.0  # at most
        if self.factors and self.factors.pairs:
            self.factors.record(runner.workspace)
        else:
            self.factors = None

    @cached_property
    def reads(self) -> list[np.ndarray] | None:
        """All that decides its result, unless it calls Python."""
        labels = (leaf.setting for leaf in leaves(self._graph) if leaf.setting[0] != place.PARTIAL)
        return None if self._calls_python else [self.program.inputs[label] for label in labels]


def _form(data: DataSets, turns: Turns, turn: int, batch_rows: int) -> Any:
    if not data.names:
        return data.sets[0].form
    whole_rows = [max(part.start + part.rows for part in parts) for parts in zip(*turns, strict=True)]
    are_repeated = [
        any(earlier[at].start == part.start for earlier in turns[:turn]) for at, part in enumerate(turns[turn])
    ]
    return data.form(whole_rows, are_repeated, batch_rows)


def _still_holds(traced: Traced) -> bool:
    return bool(traced.snapshot and traced.snapshot.sees_everything and traced.snapshot.holds())


class Passes:
    """They serve one run after another, each between `begin_run` and `end_run`."""

    def __init__(self, strategy: Strategy, bfloat16: bool) -> None:
        self.strategy, self.runner, self._data_sets = strategy, Runner(bfloat16), 0
        self.weights: dict[Any, np.ndarray] = {}
        self._sums: dict[str, np.ndarray] = {}
        self._arrays: list[int] = []
        self._ready: dict[Any, tuple[Traced, Pass, Gathering]] = {}

    def begin_run(self, cost: Cost, profile: Profile, seed: int, densities: tuple[float, ...]) -> None:
        self._densities = densities
        self._cost, self._profile, self._key, self._is_eager = cost, profile, derive_key("layers", seed), is_eager()
        with cost.runner() as checked:  # the checks before training have run any opaque layers
            self.runner.notes = checked.notes
        self.runner.place.set_run(self._key, self.strategy.communicator.rank == 0)
        self._values = FirstRanksValues(self.strategy.communicator)
        self.terms: dict[str, np.ndarray] = {}  # this rank's sums in the last step

    def end_run(self) -> None:
        """Let go of the cost and of the data."""
        del self._cost, self._profile
        self._ready = {}
        self.runner.look_anew()

    def term(self, name: str) -> np.ndarray:
        return self._sums.setdefault(name, np.zeros(()))

    def read_weights_from(self, views: dict[str, np.ndarray]) -> None:
        """Those that are left out are read from the model."""
        slots = self.strategy.layout.slots
        self.weights = {(place.STATE, id(slot.array)): views[slot.name] for slot in slots if slot.name in views}
        if (arrays := [len(views), *(id(slot.array) for slot in slots)]) != self._arrays:
            self._arrays = arrays
            self.forget()
        self.look_again()

    def look_again(self) -> None:
        """On every rank."""
        self._ready = {
            key: each for key, each in self._ready.items() if _still_holds(each[0]) and not each[2].reads_tables
        }
        self._values.forget()

    def forget(self) -> None:
        self.runner.forget()
        self._ready = {}
        self.look_again()

    def _request(self, form: Any, rows: list[Rows], batch_rows: int, adds: bool) -> Request:
        def build(trace: ModelTrace, data: Any) -> Any:
            found = self._cost.measure_batch(trace, form, data)

            def accumulated(nodes: Sequence[Node], first: int) -> list[Node]:
                earlier = (p.leaf((place.PARTIAL, at), x.shape, x.dtype) for at, x in enumerate(nodes, first))
                return list(map(p.add, earlier, nodes, strict=True))

            sums = accumulated([found.loss, found.weight, *found.terms.values()], 0)
            parameters = [slot.array for slot in self.strategy.layout.slots]
            gradients = trace.gradients([found.loss], [p.literal(1 / batch_rows, FLOAT64)], parameters)
            outputs = (*sums, *(accumulated(gradients, len(sums)) if adds else gradients))
            return [(node, PARTIAL) for node in outputs], tuple(found.terms)

        return replace(self._cost.request(rows, build, _TRAINING), densities=self._densities)

    def _rows(self, data: DataSets, parts: Sequence[Part], are_all: bool) -> list[Rows]:
        read = partial(all_rows_of, communicator=self.strategy.communicator) if are_all else rows_of
        return [Rows(part.rows, read(dataset, part)) for dataset, part in zip(data.sets, parts, strict=True)]

    def _trace(self, data: DataSets, form: Any, rows: list[Rows], batch_rows: int, is_first: bool) -> Traced:
        """All ranks come here in the first step that has a new `batch`. Later, one alone may, for a new `variant`."""
        batch = form, tuple(each.count for each in rows), batch_rows, is_first
        variant = tuple((x.shape[1:], x.dtype.str) for each in rows for x in each.arrays)
        key = batch, variant
        traced = self.runner.cached(key) or self.runner.traced(key, self._request(form, rows, batch_rows, not is_first))
        if self._values.agree(batch, traced, variant):
            model, sources = self._cost.trainable, Reach({"data": [dataset.sources for dataset in data.sets]})
            left_alone = [*model.parameters.values(), *model.buffers.values(), *sources.arrays]
            adopt_first_ranks_values(self._cost.estimator, self.strategy.communicator, left_alone)
        return self._values.applied(batch, traced)

    def _prepare(
        self, key: Any, data: DataSets, turns: Turns, turn: int, batch_rows: int
    ) -> tuple[Traced, Pass, Gathering]:
        parts, is_first, is_last = turns[turn], turn == 0, turn == len(turns) - 1
        rows = self._rows(data, parts, are_all=self._is_eager)
        traced = self._trace(data, _form(data, turns, turn, batch_rows), rows, batch_rows, is_first)
        share = is_first, is_last, data.sets[0].is_local, traced.form, *(len(part.numbers) for part in parts)
        self.terms |= {name: self.term(name) for name in traced.form}
        programs = traced.compiled.programs
        if share not in programs:
            if len(programs) >= _MOST_PASSES:
                programs.clear()
            programs[share] = Pass(self, traced, data, parts, is_first, is_last)
        if len(self._ready) >= _MOST_PASSES * len(turns):
            self._ready = {}
        self._ready[key] = traced, programs[share], Gathering(programs[share].program, parts)
        return self._ready[key]

    def _make_room(self, data_sets: int) -> None:
        self._data_sets = data_sets
        make_room(self.runner, data_sets)
        self.runner.place.set_run(self._key, self.strategy.communicator.rank == 0)
        self.forget()

    def run(
        self, data: DataSets, turns: Turns, batch_rows: int, step: int, on_loaded: Callable[[Pass], bool] | None = None
    ) -> None:
        """`on_loaded` sees each pass with its inputs in place, and says whether to run it."""
        if len(data.sets) != self._data_sets:
            self._make_room(len(data.sets))
        where, first, last = self.runner.place, data.sets[0], len(turns) - 1
        where.set_step(step)
        for term in self.terms.values():
            term.fill(0)
        for turn, parts in enumerate(turns):
            form = _form(data, turns, turn, batch_rows) if data.names else first.form
            key: Any = batch_rows, turn == 0, turn == last, form, first.is_local
            for data_set, (rows, first_row, numbers, arrays, is_table, start) in enumerate(parts):
                where.set_rows(start, first_row - start, data_set)
                key += rows, len(numbers), is_table or tuple([(array.shape, array.dtype) for array in arrays])
            ready = None if self._is_eager else self._ready.get(key)
            traced, chosen, gathering = ready or self._prepare(key, data, turns, turn, batch_rows)
            program = chosen.program
            program.set_constants(traced.constants)
            gathering.load(parts)
            if on_loaded and not on_loaded(chosen):
                continue
            self.strategy.use(chosen.factors)
            loaded = perf_counter()
            program.tapes[0].replay()
            forwarded = perf_counter()
            program.tapes[1].replay()
            if traced.buffers:
                traced.store_buffers(program.outputs)
            self._profile.note_pass(loaded, forwarded, perf_counter(), chosen.forward_share)

    def explain(self, data: DataSets, turns: Turns, batch_rows: int) -> str | None:
        """On every rank, after a step that was not finite: the user's line that made it so, if one did."""
        if all(traced.snapshot for traced, *_ in self._ready.values()) and not self._is_eager:
            return None
        for turn, parts in enumerate(turns):
            form, rows = _form(data, turns, turn, batch_rows), self._rows(data, parts, are_all=True)
            request = self._request(form, rows, batch_rows, adds=False)
            for data_set, part in enumerate(parts):
                self.runner.place.set_rows(part.start, 0, data_set)
            if found := self.strategy.communicator.on_first_rank(
                partial(first_maker, self.runner, request), patiently=True
            ):
                return found
        return None
