"""Run a cost over a dict of data sets, outside training.

Each set is seen as consecutive batches of `BATCH_ROWS`, on any number of ranks. The first batches of all sets run
together, then the second ones, and so on. A set that has run out goes round again, but its rows count only once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.running import Build, Runner, Traced, key_of
from ...core.tracing import Rows, is_eager
from ...costs.batches import make_room, run_whole
from ...costs.cost import Cost
from ...data.feeds import steps_in_a_pass
from ...data.parts import Part, all_rows_of, own_part
from ...data.sets import DataSets
from ...distributed.communicator import Communicator
from ..checks.data import blame_values
from ..replica.first_rank import FirstRanksValues
from .inference import BATCH_ROWS, PLAINLY, Setting, repeated


class _Batches:
    def __init__(
        self, cost: Cost, data: DataSets, build: Callable[[Any], Build], runner: Runner, setting: Setting
    ) -> None:
        self._cost, self._data, self._build, self._runner, self._setting = cost, data, build, runner, setting
        self._counts = [steps_in_a_pass(dataset.rows, BATCH_ROWS) for dataset in data.sets]
        self.count = max(self._counts)
        self.traces: dict[Any, Traced] = {}

    def rows(self, turn: int) -> list[range]:
        starts = (turn % count * BATCH_ROWS for count in self._counts)
        return [
            range(start, min(start + BATCH_ROWS, each.rows))
            for start, each in zip(starts, self._data.sets, strict=True)
        ]

    def key(self, turn: int) -> tuple[Any, ...]:
        return tuple(map(len, self.rows(turn))), tuple(turn >= count for count in self._counts)

    def trace(self, key: Any, arrays: list[list[np.ndarray]]) -> Traced:
        form = self._data.form([dataset.rows for dataset in self._data.sets], key[1])
        request = self._cost.request([*map(Rows, key[0], arrays, strict=True)], self._build(form))
        return self._runner.traced(
            ("score", form, key, self._setting.has_dropout, *(key_of([x[:0] for x in each]) for each in arrays)),
            self._setting.applied(request),
        )

    def trace_all(self) -> None:
        for key in dict.fromkeys(map(self.key, range(self.count))):
            self.traces[key] = self.trace(
                key, [*map(repeated, (each.first_row for each in self._data.sets), key[0], strict=True)]
            )


def sums_over_sets(
    cost: Cost, data: DataSets, build: Callable[[Any], Build], communicator: Communicator, setting: Setting
) -> tuple[Any, np.ndarray]:
    """On every rank, what a trace says of its outputs, which are numbers, and their sums. Ranks take whole turns."""
    rank, size, values = communicator.rank, communicator.size, FirstRanksValues(communicator)
    with cost.runner() as runner:
        make_room(runner, len(data.sets))
        batches = _Batches(cost, data, build, runner, setting)
        communicator.together(batches.trace_all)
        for key, traced in batches.traces.items():
            values.agree(key, traced)
        sums = np.zeros(len(traced.compiled.graph))

        def from_shards(turn: int) -> list[Any]:
            pairs = list(zip(data.sets, batches.rows(turn), strict=True))
            parts = communicator.together(
                lambda: [each.is_local and own_part(each, rows.start, len(rows), rank, size) for each, rows in pairs]
            )
            return [part and all_rows_of(each, part, communicator) for each, part in zip(data.sets, parts, strict=True)]

        def add(turn: int, gathered: list[Any]) -> None:
            key, numbers = batches.key(turn), batches.rows(turn)
            arrays = [given or each.read(rows) for given, each, rows in zip(gathered, data.sets, numbers, strict=True)]
            traced = batches.trace(key, arrays) if is_eager() else batches.traces[key]
            setting.place(runner, turn * BATCH_ROWS, 0, len(arrays))
            outputs = run_whole(runner, values.applied(key, traced), arrays)
            for dataset, rows, each in (
                () if np.isfinite(np.array(outputs)).all() else zip(data.sets, numbers, arrays, strict=True)
            ):
                if blame := blame_values(cost, dataset, Part(len(rows), 0, rows, each)):
                    raise ValueError(blame)
            sums[...] += outputs

        has_shards = any(dataset.is_local for dataset in data.sets)
        for first in range(0, batches.count, size):
            turns = range(first, min(first + size, batches.count))
            own = [None] * len(data.sets)
            for turn in turns if has_shards else ():
                gathered = from_shards(turn)
                own = gathered if turn == first + rank else own
            with communicator.failing_together():
                if rank < len(turns):
                    add(turns[rank], own)
        PLAINLY.place(runner, 0, 0, len(data.sets))
    communicator.sum_in_place(sums)
    return traced.form, sums
