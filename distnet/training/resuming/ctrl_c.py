"""Let Ctrl-C end a run without checkpoints between two steps, and at the same one on every rank."""

import signal
import threading
from typing import Any, NoReturn

import numpy as np

from ...distributed.communicator import Communicator, on_every_rank
from ...distributed.strategies.strategy import STOP


class CtrlC:
    """It stands in for Python's own handler only. A second Ctrl-C does not wait."""

    def __init__(self, communicator: Communicator) -> None:
        self.is_in_step = self.is_pending = False
        self._is_alone = communicator.size == 1

    def install(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note)

    def remove(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._note:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, _number: int, _frame: Any) -> None:
        if self.is_pending or (self._is_alone and not self.is_in_step):
            raise KeyboardInterrupt
        self.is_pending = True

    def vote(self, status: np.ndarray) -> None:
        if self.is_pending:
            status[STOP] = 1

    def end_run(self) -> NoReturn:
        raise on_every_rank(KeyboardInterrupt())
