"""Decide when each term of a formula is computed: once a tile, once a row, or in which sweep along the row."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..strides import Spacing
from .formula import ROW_REDUCTIONS, Formula
from .operations import OPERATIONS

LONGEST_KEPT_ROW = 4096
_MOST_KEPT, _COST_WORTH_KEEPING, _COST_OF_GATHERING = 8, 8, 30


class Access(NamedTuple):
    """How an operand moves within a tile."""

    by_row: bool
    spacing: Spacing


@dataclass(frozen=True)
class Program:
    """All that is compiled in. A "narrow" row fits a vector, and the terms of a "long" one do not fit the stack."""

    formula: Formula
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    lanes: int
    rows: Literal["narrow", "wide", "long"]


def cost_of(formula: Formula, places: list[int]) -> int:
    names = (formula.terms[place].name for place in places)
    return sum(OPERATIONS[name].cost if name in OPERATIONS else name != "literal" for name in names)


class Stages:
    """A term's stage is the number of sweeps along the row that must come before it."""

    def __init__(self, program: Program) -> None:
        self.program, self.formula = program, program.formula
        self.by_row: set[int] = set()
        self.by_column: set[int] = set()
        self.stage: list[int] = []
        for place, term in enumerate(self.formula.terms):
            reduces = term.name in ROW_REDUCTIONS
            access = program.inputs[int(term.value or 0)] if term.name == "input" else Access(reduces, "repeated")
            if access.by_row or self.by_row.intersection(term.arguments):
                self.by_row.add(place)
            if access.spacing != "repeated" or (not reduces and self.by_column.intersection(term.arguments)):
                self.by_column.add(place)
            self.stage.append(max((self.stage[x] for x in term.arguments), default=0) + reduces)
        self.row_results = [
            number
            for number, (_, reduction) in enumerate(self.formula.results)
            if reduction is None and program.outputs[number].spacing == "repeated"
        ]
        self.swept_results = [number for number in range(len(program.outputs)) if number not in self.row_results]
        if any(self.formula.results[number][0] in self.by_column for number in self.row_results):
            raise ValueError("a stored result varies along an axis on which its output has size 1")
        # Results wait for the last sweep, because an output may be an input that the other sweeps read.
        result_stages = [self.stage[self.formula.results[number][0]] for number in self.swept_results]
        self.sweeps = max([*self.stage, *(stage + 1 for stage in result_stages)])

    def reductions_in(self, sweep: int) -> list[int]:
        places = (place for place, term in enumerate(self.formula.terms) if term.name in ROW_REDUCTIONS)
        return [place for place in places if self.stage[place] == sweep + 1]

    def results_in(self, sweep: int) -> list[int]:
        return self.swept_results if sweep == self.sweeps - 1 else []

    def wanted_in(self, sweep: int) -> list[int]:
        reduced = [self.formula.terms[place].arguments[0] for place in self.reductions_in(sweep)]
        return reduced + [self.formula.results[number][0] for number in self.results_in(sweep)]

    def worth_keeping(self) -> list[int]:
        """Terms that a later sweep should read from the stack, since they cost more to compute again."""
        formula, kept, computed = self.formula, [], set()
        at_hand = set(range(len(formula.terms))) - self.by_column
        for sweep in range(self.sweeps if self.program.rows == "wide" else 0):
            needed = formula.needed_for(self.wanted_in(sweep), at_hand)
            used = {x for place in needed if place not in computed for x in formula.terms[place].arguments}
            for place in sorted(computed & used.union(self.wanted_in(sweep)) - at_hand):
                if len(kept) < _MOST_KEPT and self._cost(formula.needed_for([place], at_hand)) >= _COST_WORTH_KEEPING:
                    kept.append(place)
                    at_hand.add(place)
            computed.update(needed)
        return kept

    def _cost(self, places: list[int]) -> int:
        terms = (self.formula.terms[place] for place in places)
        gathers = sum(x.name == "input" and self.program.inputs[int(x.value or 0)].spacing == "apart" for x in terms)
        return cost_of(self.formula, places) + _COST_OF_GATHERING * gathers
