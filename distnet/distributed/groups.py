"""Groups of ranks that each take some members of an ensemble."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..core.arguments import whole_number

if TYPE_CHECKING:
    from .communicator import Communicator


class Group:
    """This rank's group. It serves as `comm=`, and has the members of `world()` for its own ranks.

    `members` has the numbers of those that it is to train: one, or several where there are fewer ranks than members.
    """

    def __init__(self, whole: Communicator, members: int) -> None:
        with whole.operation(f"world().split({members})"):
            self._count = whole.together(lambda: whole_number("members", members))
            groups = min(self._count, whole.size)
            index = whole.rank * groups // whole.size  # neighbours, which tend to share a node
            self._whole, self.communicator = whole, whole.part(groups, index)
        self.members = range(index, self._count, groups)
        own = self.communicator
        self.rank, self.size = own.rank, own.size
        self.sum, self.broadcast, self.barrier, self.split = own.sum, own.broadcast, own.barrier, own.split

    def gather[Result](self, results: Iterable[Result]) -> list[Result]:
        """From one result for each of this group's `members`, those of all members in order, on every rank.

        Every rank of every group calls it. It waits for the slowest group, however long that takes.
        """
        whole, found = self._whole, dict[int, Any]()
        own = list(results)  # a generator may train the members, which must be over before the ranks meet
        with whole.waiting_patiently(), whole.operation("gather, of the groups from world().split"):
            with whole.failing_together():
                if len(own) != len(self.members):
                    raise ValueError(f"gather takes a result for each of members {list(self.members)}, not {len(own)}")
            for each in whole.all_gather(dict(zip(self.members, own, strict=True)) if self.rank == 0 else {}):
                found |= each
        return [found[member] for member in range(self._count)]
