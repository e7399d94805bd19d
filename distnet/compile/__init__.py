"""From a graph to a tape. `program.py` lists the passes in order."""
