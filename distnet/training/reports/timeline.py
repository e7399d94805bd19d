"""All ranks' first steps in the Trace Event format, which Perfetto opens."""

import json
import os
import socket
from time import perf_counter

from ...distributed.communicator import Communicator
from ...formats.container import write_atomically
from .profile import PHASES, Profile

_MOST_EVENTS = 400_000  # over all ranks
_PROCESS = 1


def write_timeline(path: str | os.PathLike[str], profile: Profile, communicator: Communicator) -> None:
    communicator.sync()
    now = perf_counter()  # the ranks leave the barrier together, which aligns their clocks
    own = [
        (phase, start - now, end - start)
        for phase, start, end in (profile.events or [])[: _MOST_EVENTS // communicator.size]
    ]
    ranks = communicator.all_gather((socket.gethostname(), own))

    def write() -> None:
        origin = min((events[0][1] for _, events in ranks if events), default=0.0)
        # Ranks are threads of one process, because Perfetto opens with several processes folded up.
        trace = [{"name": "process_name", "ph": "M", "pid": _PROCESS, "args": {"name": "distnet"}}]
        for rank, (host, events) in enumerate(ranks):
            where = {"pid": _PROCESS, "tid": rank + 1}
            trace.append({"name": "thread_name", "ph": "M", "args": {"name": f"rank {rank} ({host})"}, **where})
            for phase, start, length in events:
                begin, end = (round((moment - origin) * 1e6) for moment in (start, start + length))
                trace.append({"name": PHASES[phase], "ph": "X", "ts": begin, "dur": end - begin, **where})
        write_atomically(path, json.dumps({"traceEvents": trace}).encode())

    communicator.on_first_rank(write)
