"""Decide when each term of a formula is computed: once a tile, once a row, or in which sweep along the row."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..runtime.processor import lanes_of
from ..strides import Spacing
from .formula import ROW_REDUCTIONS, Formula
from .operations import OPERATIONS

# A group of rows holds no more, so it stays in the first cache, and no lane adds more than 256 numbers in float32.
GROUP_ELEMENTS = 256 * lanes_of("float32")
_MOST_KEPT, _COST_WORTH_KEEPING, _COST_OF_GATHERING = 8, 8, 30

type RowKind = Literal["narrow", "wide", "long"]


class Access(NamedTuple):
    """How an operand moves within a tile."""

    down: Spacing
    along: Spacing


@dataclass(frozen=True)
class Program:
    """All that is compiled in. A "narrow" row fits a vector, and a "long" one exceeds `GROUP_ELEMENTS`."""

    formula: Formula
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    lanes: int
    rows: RowKind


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
            down, along = program.inputs[int(term.value or 0)] if term.name == "input" else ("repeated", "repeated")
            if down != "repeated" or reduces or self.by_row.intersection(term.arguments):
                self.by_row.add(place)
            if along != "repeated" or (not reduces and self.by_column.intersection(term.arguments)):
                self.by_column.add(place)
            self.stage.append(max((self.stage[x] for x in term.arguments), default=0) + reduces)
        self.row_results = [
            number
            for number, (_, reduction) in enumerate(self.formula.results)
            if reduction is None and program.outputs[number].along == "repeated"
        ]
        self.swept_results = [number for number in range(len(program.outputs)) if number not in self.row_results]
        if any(self.formula.results[number][0] in self.by_column for number in self.row_results):
            raise ValueError("a stored result varies along an axis on which its output has size 1")
        # Results wait for the last sweep, because an output may be an input that the other sweeps read.
        result_stages = [self.stage[self.formula.results[number][0]] for number in self.swept_results]
        self.sweeps = max([*self.stage, *(stage + 1 for stage in result_stages)])

    def has_row_terms(self) -> bool:
        """Whether anything is computed for a group's rows in the lanes of a vector."""
        computed = any(self.formula.terms[x].name != "input" for x in self.by_row - self.by_column)
        return computed or any(down != "repeated" and along == "repeated" for down, along in self.program.outputs)

    def reductions_in(self, sweep: int) -> list[int]:
        places = (place for place, term in enumerate(self.formula.terms) if term.name in ROW_REDUCTIONS)
        return [place for place in places if self.stage[place] == sweep + 1]

    def results_in(self, sweep: int) -> list[int]:
        return self.swept_results if sweep == self.sweeps - 1 else []

    def stored_after(self, sweep: int) -> list[int]:
        """The results that the next sweep stores in whole lines, which can be fetched while this one computes."""
        following = self.results_in(sweep + 1) if self.program.rows == "wide" else []
        stored = (number for number in following if self.formula.results[number][1] is None)
        return [number for number in stored if self.program.outputs[number].along == "adjacent"]

    def wanted_in(self, sweep: int) -> list[int]:
        reduced = [self.formula.terms[place].arguments[0] for place in self.reductions_in(sweep)]
        return reduced + [self.formula.results[number][0] for number in self.results_in(sweep)]

    def row_terms_in(self, sweep: int) -> list[int]:
        """The terms with a value for each row that this sweep uses."""
        wanted, terms = self.wanted_in(sweep), self.formula.terms
        needed = self.formula.needed_for(wanted, set(range(len(terms))) - self.by_column)
        used = {x for place in needed for x in terms[place].arguments}.union(wanted)
        return sorted(used & self.by_row - self.by_column)

    def kept(self) -> list[int]:
        """Terms that a later sweep should read from the stack, since they cost more to compute again."""
        formula = self.formula
        kept: list[int] = []
        computed: set[int] = set()
        at_hand = set(range(len(formula.terms))) - self.by_column
        if self.program.rows == "narrow":
            at_hand |= self.by_column - self.by_row
        for sweep in range(0 if self.program.rows == "long" else self.sweeps):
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
        gathers = sum(x.name == "input" and self.program.inputs[int(x.value or 0)].along == "apart" for x in terms)
        return cost_of(self.formula, places) + _COST_OF_GATHERING * gathers
