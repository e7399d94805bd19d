"""A model's buffers as they were before a step, for a step that is refused or that makes several passes."""

from ...core.parametrized import Parametrized


class Buffers:
    def __init__(self, model: Parametrized) -> None:
        self._model = model
        self._kept = [(name, array, array.copy()) for name, array in model.buffers.items() if array.flags.writeable]
        self.arrays = [array for _, array, _ in self._kept]

    def keep(self) -> None:
        for _, array, before in self._kept:
            before[...] = array

    def restore(self) -> None:
        for name, _, before in self._kept:
            self._model.buffers[name][...] = before
