"""The loop that runs a formula on tiles of rows and columns.

A tile's rows go in groups, of at most as many as a vector has lanes. A whole group goes through each sweep before the
next begins, so no row waits for its own reduction, and the terms of rows are computed for all of them at once.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..runtime.launch import Kernel
from ..runtime.tracing import Pointer, Value, Variable, constant, loop, minimum, share, where
from ..strides import Line, first_of, moved
from ..vectors import chunks, load, prefetch, stack_array, store, whole_or_masked
from .formula import ROW_REDUCTIONS
from .operations import COMBINATIONS, OPERATIONS, cast, identity_of
from .stages import GROUP_ELEMENTS, Program, Stages, cost_of
from .totals import RowTotals, Total

type Known = dict[int, Value]
_COST_WORTH_REPEATING = 24  # a dearer sweep compiles once, and branches for the end of the row


class _Tile:
    """Emits the code for one tile. An operand is a pointer with its strides between rows and between columns."""

    def __init__(self, program: Program, operands: list[Any], columns: Value) -> None:
        self.program, self.terms, self.results = program, program.formula.terms, program.formula.results
        self.stages, self.lanes = Stages(program), program.lanes
        self.operands, self.columns = operands, columns
        self.is_narrow = program.rows == "narrow"
        self.mask = first_of(columns, self.lanes) if self.is_narrow else None
        self.steady: Known = {}
        self.totals: dict[int, Total] = {}  # by the result's number
        self.kept: dict[int, Pointer] = {}

    def emit(self, rows: Value, group: Value) -> None:
        stages, places = self.stages, range(len(self.terms))
        steady = [x for x in places if x not in stages.by_row and (self.is_narrow or x not in stages.by_column)]
        self._compute(steady, self.steady, self._read_along(steady, 0, 0, self.mask))
        for number, (_, reduction) in enumerate(self.results):
            down, along = self.program.outputs[number]
            if reduction and down == "repeated" and (self.is_narrow or along == "repeated"):
                self.totals[number] = Total(reduction, self._output(number).first.dtype, self.lanes, is_long=True)
                self.totals[number].begin()
        for first in loop(0, rows, group):
            self._emit_group(first, minimum(rows - first, group))
        for number, total in self.totals.items():
            if (output := self._output(number)).spacing == "repeated":
                output.write(0, total.across_lanes())
            else:
                output.write(0, total.in_each_lane(), self.mask)

    def _emit_group(self, first: Value, count: Value) -> None:
        stages, inputs = self.stages, len(self.program.inputs)
        known, mask = dict(self.steady), first_of(count, self.lanes)
        finished: Known = {}  # by the result's number

        def compute(places: Iterable[int]) -> None:
            needed = self.program.formula.needed_for(places, known)
            self._compute(
                needed, known, {x: self._down(k).read(first, self.lanes, mask) for x, k in self._inputs(needed)}
            )

        for sweep in range(stages.sweeps):
            by_row = [x for x in stages.row_terms_in(sweep) if self.terms[x].name != "input"]
            compute(by_row)
            reductions = {
                x: self._row_totals(ROW_REDUCTIONS[self.terms[x].name], np.dtype(self.terms[x].dtype))
                for x in stages.reductions_in(sweep)
            }
            results = {
                number: self._row_totals(reduction, self._output(number).first.dtype)
                for number in stages.results_in(sweep)
                if (reduction := self.results[number][1]) and number not in self.totals
                if self.program.outputs[number].along == "repeated"
            }
            self._emit_sweep(sweep, first, count, {x: known[x] for x in by_row}, reductions, results)
            known |= {place: totals.by_row() for place, totals in reductions.items()}
            finished |= {number: totals.by_row() for number, totals in results.items()}
        compute(self.results[number][0] for number in stages.row_results)
        finished |= {number: known[self.results[number][0]] for number in stages.row_results}
        for number, value in finished.items():
            output = self._down(inputs + number)
            output.write(first, cast(value, output.first.dtype).splat(self.lanes), mask)

    def _emit_sweep(
        self,
        sweep: int,
        first: Value,
        count: Value,
        by_row: Known,
        reductions: dict[int, RowTotals],
        results: dict[int, RowTotals],
    ) -> None:
        stages, lanes, totals = self.stages, self.lanes, [*reductions.values(), *results.values()]
        spaces = {place: stack_array(vector.dtype, lanes) for place, vector in by_row.items()}
        for place, vector in by_row.items():
            store(spaces[place], 0, vector)
        running = self.totals | results
        row_inputs = self._inputs(stages.row_terms_in(sweep))
        padded_columns = lanes if self.is_narrow else (self.columns + lanes - 1) & -lanes
        at_hand = {*self.steady, *stages.row_terms_in(sweep), *self.kept}
        needed = self.program.formula.needed_for(stages.wanted_in(sweep), at_hand)
        to_keep = {x: stack_array(np.dtype(self.terms[x].dtype), GROUP_ELEMENTS) for x in stages.kept() if x in needed}
        for member in loop(0, count):
            row, values = first + member, self.steady | {place: space[member] for place, space in spaces.items()}
            self._compute([x for x, _ in row_inputs], values, {x: self._down(k).read(row, 0) for x, k in row_inputs})
            for total in totals:
                total.begin()
            for column, left in self._vectors(cost_of(self.program.formula, needed)):
                at = member * padded_columns + column
                values |= {place: load(space, at, width=lanes) for place, space in self.kept.items()}
                self._compute(needed, values, self._read_along(needed, row, column, left))
                for number in stages.stored_after(sweep):
                    prefetch(self._output(number, row).at(column), 0, write=True)
                for place, space in to_keep.items():
                    store(space, at, values[place])
                for mask in self._masks(left):
                    for place, total in reductions.items():
                        total.include(values[self.terms[place].arguments[0]], mask)
                    # Stores come last: LLVM 22 moves a masked load down to a `where` on its mask, even past a store.
                    for number in sorted(stages.results_in(sweep), key=lambda x: x not in running):
                        if number in running:
                            running[number].include(values[self.results[number][0]], mask)
                        else:
                            self._deliver(number, values[self.results[number][0]], row, column, mask)
            for total in totals:
                total.end(member)
        self.kept |= to_keep

    def _compute(self, places: Iterable[int], known: Known, inputs: Known) -> None:
        for place in places:
            term = self.terms[place]
            if term.name in ("input", "literal"):
                value = inputs[place] if term.name == "input" else constant(term.value, term.dtype)
            else:
                lanes = max(known[x].lanes for x in term.arguments)
                value = OPERATIONS[term.name].emit(*(known[x].splat(lanes) for x in term.arguments))
            known[place] = cast(value, term.dtype)

    def _read_along(self, places: list[int], row: Value | int, column: Value | int, left: Value | None) -> Known:
        lines = {place: self._along(operand, row) for place, operand in self._inputs(places)}
        vectors = {
            place: Variable(constant(0, line.first.dtype).splat(self.lanes))
            for place, line in lines.items()
            if line.spacing != "repeated"
        }
        for mask in self._masks(left) if vectors else ():
            for place, vector in vectors.items():
                vector.value = lines[place].read(column, self.lanes, mask)
        return {place: vectors[place].value if place in vectors else line.read(0, 0) for place, line in lines.items()}

    def _deliver(self, number: int, value: Value, row: Value, column: Value | int, mask: Value | None) -> None:
        output, reduction = self._output(number, row), self.results[number][1]
        value = cast(value, output.first.dtype).splat(self.lanes)
        if reduction:
            before = where(row == 0, identity_of(reduction, value.dtype), output.read(column, self.lanes, mask))
            value = COMBINATIONS[reduction](before, value)
        output.write(column, value, mask)

    def _row_totals(self, reduction: str, dtype: np.dtype) -> RowTotals:
        return RowTotals(reduction, dtype, self.lanes, self.program.rows == "long")

    def _vectors(self, cost: int) -> Iterable[tuple[Value | int, Value | None]]:
        """Emits a loop over a row's vectors, each with None if it is whole, else with a mask or the columns left."""
        if self.is_narrow:
            return [(0, self.mask)]
        if cost <= _COST_WORTH_REPEATING:
            return chunks(0, self.columns, self.lanes)
        return ((column, self.columns - column) for column in loop(0, self.columns, self.lanes))

    def _masks(self, left: Value | None) -> Iterable[Value | None]:
        return [left] if left is None or left.lanes else whole_or_masked(left, self.lanes)

    def _inputs(self, places: Iterable[int]) -> list[tuple[int, int]]:
        """The places of the input terms among these, each with its operand's number."""
        return [(x, int(self.terms[x].value or 0)) for x in places if self.terms[x].name == "input"]

    def _down(self, operand: int) -> Line:
        pointer, stride, _ = self.operands[operand]
        return Line(pointer, stride, (self.program.inputs + self.program.outputs)[operand].down)

    def _along(self, operand: int, row: Value | int) -> Line:
        spacing = (self.program.inputs + self.program.outputs)[operand].along
        return Line(self._down(operand).at(row), self.operands[operand][2], spacing)

    def _output(self, number: int, row: Value | int = 0) -> Line:
        return self._along(len(self.program.inputs) + number, row)


@Kernel
def fused(task: Any, program: Program, arrays: Any, strides: Any, tiles: Pointer, count: Value, group: Value) -> None:
    """`arrays` are the inputs, then the outputs. A row of `tiles` holds a tile's rows, columns and offset in each."""
    for number in loop(*share(task, count)):
        tile = tiles + number * (2 + len(arrays))
        operands = [(moved(array, tile[2 + place]), *strides[place]) for place, array in enumerate(arrays)]
        _Tile(program, operands, tile[1]).emit(tile[0], group)
