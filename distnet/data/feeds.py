"""The batches of a run, from one data set or several."""

import itertools
from collections.abc import Iterator, Sequence

from .feed import Feed
from .order import Order
from .parts import Part, Turns, in_turns
from .sets import DataSets


def steps_in_a_pass(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


class Feeds:
    """An epoch is a pass over the set numbered `lead`. The others go round and round, from one epoch into the next."""

    def __init__(
        self,
        data: DataSets,
        orders: Sequence[Order],
        lead: int,
        ranks: int,
        micro_batch_size: int | None,
        gathers: Sequence[bool],
    ) -> None:
        self._lead, self._sizes = lead, [order.batch_size for order in orders]
        self._steps = [steps_in_a_pass(each.rows, size) for each, size in zip(data.sets, self._sizes, strict=True)]
        described = zip(data.sets, orders, gathers, strict=True)
        self._feeds = [Feed(dataset, order, ranks, micro_batch_size, each) for dataset, order, each in described]

    def batches(self, epoch: int, place: int) -> Iterator[Turns]:
        """From `place` in the leading set to the end of the epoch."""
        lead = self._lead
        leading, step = self._feeds[lead].batches(epoch, place), epoch * self._steps[lead] + place // self._sizes[lead]
        each = [leading if number == lead else self._going_round(number, step) for number in range(len(self._feeds))]
        return map(in_turns, zip(*each, strict=False))

    def _going_round(self, number: int, step: int) -> Iterator[list[Part]]:
        first, steps_done = divmod(step, self._steps[number])
        for turn in itertools.count(first):
            yield from self._feeds[number].batches(turn, steps_done * self._sizes[number] if turn == first else 0)

    def wait(self) -> None:
        for feed in self._feeds:
            feed.wait()

    def refresh(self) -> None:
        for feed in self._feeds:
            feed.refresh()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()
