"""What a function's compiled code does, reads and changes. Its source may be missing, or edited since it was loaded."""

import dis
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Where these appear depends on how the source is laid out.
_WITHOUT_MEANING = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "JUMP", "PUSH_NULL", "POP_TOP", "COPY", "SWAP")


class _Operation(NamedTuple):
    name: str
    argument: Any
    start: Any  # of its expression in the source


class Read(NamedTuple):
    """`options.noise["x"]` is the variable `options`, then `(".", "noise")` and `("[", "x")`."""

    variable: str
    is_global: bool
    path: tuple[tuple[str, Any], ...]
    is_changed: bool  # in place


@dataclass
class Reading:
    digest: str = ""  # the same whatever the comments, the layout and the names of local variables
    reads: list[Read] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)  # variables from outside, and attributes after a dot
    imports: bool = False


def _operations(code: CodeType) -> Iterator[_Operation]:
    for instruction in dis.get_instructions(code):
        name, argument, place = instruction.opname, instruction.argval, instruction.positions
        start = place and (place.lineno, place.col_offset)
        if "_FAST" in name:  # two on one line are fused
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, variable in zip(verbs, argument if isinstance(argument, tuple) else [argument], strict=True):
                yield _Operation(f"{verb}_FAST", variable, start)
        elif name == "LOAD_SMALL_INT":
            yield _Operation("LOAD_CONST", argument, start)
        elif name == "BINARY_OP":
            yield _Operation(instruction.argrepr, None, start)
        elif not name.startswith(_WITHOUT_MEANING):
            yield _Operation(name, None if instruction.jump_target is not None else argument, start)


def _read_at(operations: list[_Operation], at: int, changed_starts: set[Any]) -> Read:
    first, path = operations[at], list[tuple[str, Any]]()
    is_changed = first.start in changed_starts
    while True:
        following, *after = operations[at + 1 : at + 3]
        if following.name == "LOAD_ATTR":
            path, at = [*path, (".", following.argument)], at + 1
        elif following.name == "LOAD_CONST" and after and after[0].name == "[]":
            path, at = [*path, ("[", following.argument)], at + 2
        else:
            break
        is_changed |= operations[at].start in changed_starts
    is_changed |= following.name == "LOAD_CONST" and following.argument == ("out",)
    return Read(first.argument, first.name == "LOAD_GLOBAL", tuple(path), is_changed)


@lru_cache(1024)
def read_code(code: CodeType) -> Reading:
    reading, operations, meaning = Reading(), [*_operations(code), _Operation("END", None, None)], []
    numbers = {name: at for at, name in enumerate(code.co_varnames[: code.co_argcount])}
    changed_starts = {each.start for each in operations if each.name in ("STORE_SUBSCR", "STORE_SLICE")}
    for at, (name, argument, _) in enumerate(operations):
        if name in ("LOAD_GLOBAL", "LOAD_DEREF") or (name == "LOAD_FAST" and argument not in _cells(code)):
            reading.reads.append(_read_at(operations, at, changed_starts))
        elif name == "STORE_ATTR":
            reading.assigned.add(f".{argument}")
        elif name == "STORE_GLOBAL" or (name == "STORE_DEREF" and argument in code.co_freevars):
            reading.assigned.add(argument)
        reading.imports |= name == "IMPORT_NAME"

        if isinstance(argument, CodeType):
            inner = read_code(argument)
            reading.reads += [read for read in inner.reads if read.is_global or read.variable in argument.co_freevars]
            reading.assigned |= inner.assigned
            reading.imports |= inner.imports
            argument = inner.digest
        elif name.endswith(("_FAST", "_DEREF", "_CELL")):
            argument = numbers.setdefault(argument, len(numbers))
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        meaning.append((name, argument))
    reading.digest = hashlib.sha256(repr(meaning).encode()).hexdigest()[:16]
    return reading


def _cells(code: CodeType) -> tuple[str, ...]:
    """Loaded as locals, these are only being handed to an inner function."""
    return code.co_cellvars + code.co_freevars
