"""The one way from NumPy code to a program, and the one cache of programs.

Code is traced again whenever something that it may read has changed, so it sees all as it is then. A graph that has
been seen before only gets its new constants.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..compile import place
from ..compile.lowering import Hooks
from ..compile.program import Program, leaves, optimized
from ..compile.rows import Placement
from ..kernels.runtime.workspace import Workspace, aligned_empty
from ..tensor.array import Array
from ..tensor.conversions import Conversions
from ..tensor.errors import TraceError
from ..tensor.graph import Node, signature
from .attributes import model_lock
from .compiled import Compiled, Traced
from .parametrized import Parametrized
from .repeatable import require_repeatable, unnoticed
from .snapshot import Snapshot
from .surroundings import Surroundings, Unknowable
from .tracing import Mode, ModelTrace, Rows, is_eager
from .tree import walk

_MOST_GRAPHS, _MOST_PROGRAMS, _MOST_TRACES = 16, 32, 256
_LARGEST_COPIED_BYTES = 1 << 21
_ADAPTS_NAMES = "adapts names"

type Guard = Snapshot | Surroundings  # while it holds, another trace would find the same
# (the trace, each data set's arrays) -> the outputs, how ranks hold each, and whatever else the caller needs to know
type Build = Callable[[ModelTrace, list[list[Array]]], tuple[Sequence[tuple[Node, Placement]], Any]]


@dataclass
class Request:
    """What to trace. `holders` are objects beside the model whose attributes `build` reads."""

    model: Parametrized
    rows: Sequence[Rows]
    build: Build
    mode: Mode = Mode()  # noqa: RUF009  (a tuple)
    holders: Sequence[Any] = ()
    densities: tuple[float, ...] = ()  # of the first data set's arrays
    is_known_by_key: bool = True  # else `build` has arguments of the user's, which may differ from call to call


def _built(trace: ModelTrace, request: Request) -> tuple[list[Node], list[Placement], Any]:
    with trace.running():
        outputs, form = request.build(trace, trace.data())
        outputs = [*outputs, *((node, "whole") for _, node in trace.changed_buffers())]
        trace.updated = [buffer for buffer, _ in trace.changed_buffers()]
    return [node for node, _ in outputs], [placement for _, placement in outputs], form


def _filled(rows: Rows) -> Rows:
    return rows._replace(arrays=[np.resize(x, (rows.count * rows.for_each_row, *x.shape[1:])) for x in rows.arrays])


def is_small(traced: Traced, arrays: Sequence[np.ndarray]) -> bool:
    return sum(x.nbytes for x in arrays) + traced.compiled.output_bytes <= _LARGEST_COPIED_BYTES


class Runner:
    """The programs of one model or cost. They share one workspace."""

    def __init__(self, bfloat16: bool = False, notes: dict[Any, Any] | None = None) -> None:
        self.notes = {} if notes is None else notes
        self.place, self.workspace, self._bfloat16 = place.Place(), Workspace(), bfloat16
        self._compiled: dict[Any, Compiled] = {}
        self._traced: dict[Any, tuple[Traced, Guard]] = {}
        self._misses: Counter[Any] = Counter()  # traces of users' code in a row, that nothing spared
        self._checked: set[Compiled] = set()
        self.last_call: Callable[[np.ndarray], Any] | None = None  # see `calls.output`

    def _new_trace(self, request: Request, known: dict[Any, Any] | None, notes_lines: bool) -> ModelTrace:
        trace = ModelTrace(
            request.model, request.rows, request.mode, self.notes, is_eager=known is not None, notes_lines=notes_lines
        )
        trace.inputs |= {label: np.array(values) for label, values in (known or {}).items()}  # they may be read late
        trace.adapts_names = _ADAPTS_NAMES in self.notes
        return trace

    def _adapting[Result](self, attempt: Callable[[], Result]) -> Result:
        """What NumPy's protocols could not reach gets a second try. See `tensor.adapting`."""
        if _ADAPTS_NAMES not in self.notes:
            try:
                return attempt()
            except TraceError as error:
                if not error.is_unreached:
                    raise
            self.notes[_ADAPTS_NAMES] = True
        return attempt()

    def trace(
        self, request: Request, known: dict[Any, Any] | None = None, notes_lines: bool = False
    ) -> tuple[ModelTrace, list[Node], list[Placement], Any]:
        """A graph that is not to be run. `known` has the values of the program's inputs, for an eager trace.

        One that `notes_lines` is eager only then. Others are when debugging, on the given rows over and over.
        """
        is_made_up = known is None and not notes_lines and is_eager()
        known = self.inputs_of(replace(request, rows=[*map(_filled, request.rows)])) if is_made_up else known
        with unnoticed() if is_made_up else nullcontext():
            return self._adapting(
                lambda: (trace := self._new_trace(request, known, notes_lines), *_built(trace, request))
            )

    def inputs_of(self, request: Request) -> dict[Any, Any]:
        arrays = ((n, k, array) for n, rows in enumerate(request.rows) for k, array in enumerate(rows.arrays))
        return self.place.inputs | {(place.DATA, data_set, number): array for data_set, number, array in arrays}

    def cached(self, key: Any) -> Traced | None:
        traced, guard = self._traced.get(key) or (None, None)
        if guard is None or not guard.holds() or is_eager():
            return None
        if self._misses.get(key):
            self._misses[key] = 1
        return traced

    def guard_of(self, key: Any) -> Guard | None:
        return self._traced.get(key, (None, None))[1]

    def _surroundings(self, key: Any, request: Request) -> Surroundings | None:
        """They take time to find, so code that has been traced once, or that keeps changing, seldom gets them."""
        if not (request.is_known_by_key and self._misses[key].bit_count() == 1):
            return None
        try:
            with model_lock:
                return Surroundings([*(function for _, function in walk(request.model)), *request.holders])
        except Unknowable:
            return None

    def traced(self, key: Any, request: Request) -> Traced:
        """Requests with equal `key` must differ only in what the model and the holders hold."""
        return self.cached(key) or self._adapting(lambda: self._traced_anew(key, request))

    def _traced_anew(self, key: Any, request: Request) -> Traced:
        is_whole = all(len(x) == rows.count * rows.for_each_row for rows in request.rows for x in rows.arrays)
        surroundings = self._surroundings(key, request)
        trace = self._new_trace(request, self.inputs_of(request) if is_eager() and is_whole else None, False)
        outputs, placements, form = _built(trace, request)
        identity = signature(outputs), tuple(placements), trace.rows, request.densities
        compiled = self._compiled.pop(identity, None)
        if trace.runs_users_code and compiled not in self._checked:
            self._require_repeatable(request, trace, outputs)
        if compiled is None:
            if len(self._compiled) >= _MOST_GRAPHS:
                self.forget()
            compiled = Compiled(
                optimized(outputs, self._bfloat16, request.densities), placements, trace.rows, trace.state
            )
        self._compiled[identity] = compiled
        self._checked.add(compiled)
        snapshot = None
        if not (trace.runs_users_code or trace.copied_state):
            snapshot = Snapshot([*trace.functions, *request.holders])
        constants = {label: trace.inputs[label] for label in trace.constants}
        traced = Traced(compiled, constants, form, trace.updated, trace.draws, snapshot)
        guard: Guard | None = snapshot if snapshot and snapshot.sees_everything else None
        if not (guard or trace.copied_state or compiled.calls_python) and len(self._misses) < _MOST_TRACES:
            self._misses[key] += 1
            guard = surroundings if surroundings and surroundings.covers(trace.entered.values()) else None
        self._traced.pop(key, None)
        if guard and len(self._traced) < _MOST_TRACES:
            self._traced[key] = traced, guard
        return traced

    def look_anew(self) -> None:
        """Keep the programs, but trace and check all code again."""
        self._traced, self._misses, self._checked = {}, Counter(), set()

    def forget(self) -> None:
        self._compiled, self.workspace = {}, Workspace()
        self.look_anew()

    def _require_repeatable(self, request: Request, first: ModelTrace, outputs: list[Node]) -> None:
        known = {label: x for label, x in first.inputs.items() if label not in first.constants}

        def retrace() -> tuple[ModelTrace, list[Node]]:
            trace = self._new_trace(request, known if first.is_eager else None, notes_lines=True)
            trace.conversions = Conversions(nudged=first.conversions.suspects)
            return trace, _built(trace, request)[0]

        require_repeatable(first, outputs, retrace)

    def program(self, traced: Traced, own: int | None = None, hooks: Hooks | None = None) -> Program:
        """For all rows or for `own` of them, with the trace's constants."""
        compiled, key = traced.compiled, (own, hooks and hooks.sum_in_place)
        if key not in compiled.programs:
            if len(compiled.programs) >= _MOST_PROGRAMS:
                compiled.programs.clear()
            graph = compiled.for_share(None if own is None else (own,))
            compiled.programs[key] = Program(graph, self.workspace, compiled.state | self.place.inputs, hooks=hooks)
        program: Program = compiled.programs[key]
        program.set_constants(traced.constants)
        return program

    def run(
        self, traced: Traced, arrays: Sequence[np.ndarray], own: int | None = None, hooks: Hooks | None = None
    ) -> list[np.ndarray]:
        """The outputs, in scratch memory that the next run overwrites."""
        program = self.program(traced, own, hooks)
        program.run_on(arrays)
        return program.outputs

    def run_block(
        self, traced: Traced, arrays: Sequence[np.ndarray], offset: int, results: Sequence[np.ndarray]
    ) -> None:
        """Fill `results` for the rows from `offset` on, of a graph that does not mix them."""
        own = len(arrays[0])
        self.place.set_run(0, offset == 0)
        self.place.set_rows(0, offset)
        self.program(traced, None if own == traced.compiled.rows[0] else own).run_on(arrays, results)

    def results(self, traced: Traced, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for all rows, in new arrays. Large ones are not copied, and their scratch memory is not kept."""
        compiled = traced.compiled
        if is_small(traced, arrays):
            results = [np.empty(node.shape, node.dtype) for node in compiled.graph]
            self.program(traced).run_on(arrays, results)
            return results
        given = compiled.state | self.place.inputs
        for leaf in leaves(compiled.graph):
            if leaf.setting[0] == place.DATA:
                given[leaf.setting] = np.require(arrays[leaf.setting[2]], leaf.dtype, ("C", "A", "E"))
        outputs = [aligned_empty(node.shape, node.dtype) for node in compiled.graph]
        program = Program(compiled.graph, Workspace(), given, outputs)
        program.set_constants(traced.constants)
        program.run()
        return outputs


class HasRunner:
    """Keeps its programs outside its attributes, so that copies, files and comparisons never see them."""

    __slots__ = ("__dict__", "__weakref__", "_runners")
    _runners: list[Runner]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def take_runner(self) -> Runner:
        """It is the caller's alone until `return_runner`, so that two threads never share scratch memory."""
        try:
            runner = self._runners.pop()
        except AttributeError, IndexError:
            return Runner()
        runner.last_call = None
        return runner

    def repeat_last_call(self, x: np.ndarray) -> Any:
        """Its result for `x`, if nothing else has run or changed since. Else None."""
        try:
            runner = (runners := self._runners).pop()
        except AttributeError, IndexError:
            return None
        result = runner.last_call and runner.last_call(x)
        runners.append(runner)
        return result

    def return_runner(self, runner: Runner) -> None:
        object.__setattr__(self, "_runners", [runner])

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        """After an error it is dropped, with what it had found out."""
        yield (runner := self.take_runner())
        self.return_runner(runner)


def key_of(arrays: Sequence[np.ndarray]) -> tuple[Any, ...]:
    return tuple([(array.shape, array.dtype) for array in arrays])
