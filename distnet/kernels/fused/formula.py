"""What a fused loop computes."""

import functools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

ROW_REDUCTIONS = {"row_sum": "sum", "row_max": "max", "row_min": "min"}


class Term(NamedTuple):
    """A function of the earlier terms at the places `arguments`, whose result has the type `dtype`.

    An "input" reads the array numbered `value`, and a "literal" is `value`. "row_sum", "row_max" and "row_min" reduce
    over the last axis. The other names are those of `operations.OPERATIONS`.
    """

    name: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: float | int | None = None


@dataclass(frozen=True, eq=False)
class Formula:
    """Each result is a term's place, with None to store it, or "sum", "max", "min" or "prod" to reduce it."""

    terms: tuple[Term, ...]
    results: tuple[tuple[int, str | None], ...]

    @functools.cached_property
    def _text(self) -> str:
        # As numbers, 0.0 would equal -0.0, and NaN would differ from itself.
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def needed_for(self, places: Iterable[int], known: Container[int] = ()) -> list[int]:
        """These terms and all that they follow from, in order, short of the known ones."""
        needed, waiting = set(), list(places)
        while waiting:
            if (place := waiting.pop()) not in needed and place not in known:
                needed.add(place)
                waiting += self.terms[place].arguments
        return sorted(needed)

    def pruned(self) -> tuple[Formula, list[int]]:
        """The formula without unused terms, and the former number of each of its inputs."""
        places = {old: new for new, old in enumerate(self.needed_for(place for place, _ in self.results))}
        terms, numbers = [], []
        for term in (self.terms[place] for place in places):
            if term.name == "input":
                numbers.append(int(term.value or 0))
                term = term._replace(value=len(numbers) - 1)
            terms.append(term._replace(arguments=tuple(places[x] for x in term.arguments)))
        return Formula(tuple(terms), tuple((places[place], how) for place, how in self.results)), numbers

    def without_row_reductions(self, replace: Callable[[Term], Term]) -> Formula:
        return Formula(tuple(replace(x) if x.name in ROW_REDUCTIONS else x for x in self.terms), self.results)
