"""The loop that runs a formula on tiles of rows and columns."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..runtime.launch import Kernel
from ..runtime.tracing import Pointer, Value, Variable, constant, loop, share, where
from ..strides import Line, first_of, moved
from ..vectors import fold, load, stack_array, store, whole_or_masked
from .formula import ROW_REDUCTIONS
from .operations import COMBINATIONS, OPERATIONS, cast, identity_of
from .stages import LONGEST_KEPT_ROW, Program, Stages

type Known = dict[int, Value]


class _Total:
    """A reduction under way, in each lane. Sums and products of floats are in float64, for long rows."""

    def __init__(self, reduction: str, dtype: np.dtype, lanes: int) -> None:
        self._combine, self._dtype = COMBINATIONS[reduction], dtype
        inner = np.float64 if dtype.kind == "f" and reduction in ("sum", "prod") else dtype
        self._identity = identity_of(reduction, dtype)
        self.running = Variable(constant(self._identity, inner).splat(lanes))

    def include(self, value: Value, mask: Value | None) -> None:
        running, value = self.running.value, cast(value, self._dtype)
        value = value if mask is None else where(mask, value, self._identity)
        self.running.value = self._combine(running, value.astype(running.dtype))

    def across_lanes(self) -> Value:
        return fold(self.running.value, self._combine).astype(self._dtype)


class _Tile:
    """Emits the code for one tile. Operands are the inputs, then the outputs."""

    def __init__(self, program: Program, operands: list[tuple[Pointer, Value, Value]], columns: Value) -> None:
        self.program, self.formula, self.lanes = program, program.formula, program.lanes
        self.stages = Stages(program)
        self.operands, self.columns, self.row = operands, columns, constant(0)
        self.is_narrow = program.rows == "narrow"
        self.mask = first_of(columns, self.lanes) if self.is_narrow else None
        self.totals: dict[int, _Total] = {}  # by the result's number

    def emit(self, rows: Value) -> None:
        stages, places = self.stages, range(len(self.formula.terms))
        steady = [x for x in places if x not in stages.by_row and (self.is_narrow or x not in stages.by_column)]
        known: Known = {}
        self._compute(steady, known)
        reduced = [number for number, (_, reduction) in enumerate(self.formula.results) if reduction]
        along = [number for number in reduced if self.program.outputs[number].spacing == "repeated"]
        each_row = [number for number in along if self.program.outputs[number].by_row]
        each_tile = [number for number in (reduced if self.is_narrow else along) if number not in each_row]
        self._begin(each_tile)
        for self.row in loop(0, rows):
            self._begin(each_row)
            self._emit_row(dict(known))
            self._finish(each_row)
        self.row = constant(0)
        self._finish(each_tile)

    def _emit_row(self, known: Known) -> None:
        stages, terms = self.stages, self.formula.terms
        spaces = {x: stack_array(np.dtype(terms[x].dtype), LONGEST_KEPT_ROW) for x in stages.worth_keeping()}
        kept: dict[int, Pointer] = {}
        for sweep in range(stages.sweeps + 1):
            ready = (x for x, stage in enumerate(stages.stage) if stage == sweep and x not in stages.by_column)
            self._compute([x for x in ready if x not in known], known)
            if sweep == stages.sweeps:
                break
            totals = {
                x: _Total(ROW_REDUCTIONS[terms[x].name], np.dtype(terms[x].dtype), self.lanes)
                for x in stages.reductions_in(sweep)
            }
            for column in [0] if self.is_narrow else loop(0, self.columns, self.lanes):
                values = known if self.is_narrow else dict(known)
                values |= {place: load(space, column, width=self.lanes) for place, space in kept.items()}
                self._compute(self.formula.needed_for(stages.wanted_in(sweep), values), values, column)
                for place in [x for x in spaces if x in values]:
                    kept[place] = spaces.pop(place)
                    store(kept[place], column, values[place])
                for mask in self._masks(column):
                    for place, total in totals.items():
                        total.include(values[terms[place].arguments[0]].splat(self.lanes), mask)
                    for number in stages.results_in(sweep):
                        self._deliver(number, values[self.formula.results[number][0]], column, mask)
            known |= {place: total.across_lanes() for place, total in totals.items()}
        for number in stages.row_results:
            output = self._output(number)
            output.write(0, cast(known[self.formula.results[number][0]], output.first.dtype))

    def _compute(self, places: Iterable[int], known: Known, column: Value | int = 0) -> None:
        terms = {place: self.formula.terms[place] for place in places}
        lines = {place: self._line(int(x.value or 0)) for place, x in terms.items() if x.name == "input"}
        vectors = {
            place: Variable(constant(0, line.first.dtype).splat(self.lanes))
            for place, line in lines.items()
            if place in self.stages.by_column
        }
        for mask in self._masks(column) if vectors else ():
            for place, vector in vectors.items():
                vector.value = lines[place].read(column, self.lanes, mask)
        for place, term in terms.items():
            if term.name == "input":
                value = vectors[place].value if place in vectors else lines[place].read(0, 0)
            elif term.name == "literal":
                value = constant(term.value, term.dtype)
            else:
                lanes = max(known[x].lanes for x in term.arguments)
                value = OPERATIONS[term.name].emit(*(known[x].splat(lanes) for x in term.arguments))
            known[place] = cast(value, term.dtype)

    def _deliver(self, number: int, value: Value, column: Value | int, mask: Value | None) -> None:
        output, reduction = self._output(number), self.formula.results[number][1]
        value = cast(value, output.first.dtype).splat(self.lanes)
        if number in self.totals:
            self.totals[number].include(value, mask)
        elif reduction:
            before = where(self.row == 0, identity_of(reduction, value.dtype), output.read(column, self.lanes, mask))
            output.write(column, COMBINATIONS[reduction](before, value), mask)
        else:
            output.write(column, value, mask)

    def _begin(self, numbers: list[int]) -> None:
        for number in numbers:
            reduction = str(self.formula.results[number][1])
            self.totals[number] = _Total(reduction, self._output(number).first.dtype, self.lanes)

    def _finish(self, numbers: list[int]) -> None:
        for number in numbers:
            output, total = self._output(number), self.totals[number]
            if output.spacing == "repeated":
                output.write(0, total.across_lanes())
            else:
                output.write(0, total.running.value, self.mask)

    def _masks(self, column: Value | int) -> Iterator[Value | None]:
        return iter([self.mask]) if self.is_narrow else whole_or_masked(self.columns - column, self.lanes)

    def _line(self, operand: int) -> Line:
        pointer, row_stride, column_stride = self.operands[operand]
        access = (self.program.inputs + self.program.outputs)[operand]
        return Line(moved(pointer, self.row * row_stride) if access.by_row else pointer, column_stride, access.spacing)

    def _output(self, number: int) -> Line:
        return self._line(len(self.program.inputs) + number)


@Kernel
def fused(task: Any, program: Program, arrays: Any, strides: Any, tiles: Pointer, count: Value) -> None:
    """A row of `tiles` holds a tile's rows, its columns, and its offset in each array."""
    for number in loop(*share(task, count)):
        tile = tiles + number * (2 + len(arrays))
        operands = [(moved(array, tile[2 + place]), *strides[place]) for place, array in enumerate(arrays)]
        _Tile(program, operands, tile[1]).emit(tile[0])
