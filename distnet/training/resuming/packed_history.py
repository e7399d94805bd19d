"""A history as JSON and tensors. With short epochs it grows long, and as text it would be most of a save's cost."""

from typing import Any

import numpy as np

from ...formats.container import Tensors
from ...formats.model_file import RUN_PREFIX
from ..reports.history import History

_MOST_AS_TEXT = 100  # values of one figure


def pack(history: History, tensors: Tensors) -> list[Any]:
    """A long column of numbers is added to `tensors`, and its name there stands in its place."""

    def column(name: str, values: list[Any]) -> Any:
        if len(values) <= _MOST_AS_TEXT or set(map(type, values)) not in ({float}, {int}):
            return values
        tensors[name := f"{RUN_PREFIX}history/{name}"] = np.array(values, type(values[0]))
        return name

    def table(title: str, columns: dict[str, list[Any]]) -> dict[str, Any]:
        return {name: column(f"{title}/{name}", values) for name, values in columns.items()}

    rows: Any = history.validations
    if len(rows) > _MOST_AS_TEXT and all(row.keys() == rows[0].keys() for row in rows):
        rows = table("validations", {name: [row[name] for row in rows] for name in rows[0]})
    return [table("epochs", history), table("profile", history.profile), rows]


def unpack(packed: list[Any], tensors: Tensors) -> History:
    def table(columns: Any) -> dict[str, list[Any]]:
        return {name: tensors[each].tolist() if isinstance(each, str) else each for name, each in dict(columns).items()}

    epochs, profile, rows = packed
    if isinstance(rows, dict):
        rows = [dict(zip(rows, values, strict=True)) for values in zip(*table(rows).values(), strict=True)]
    return History(table(epochs), table(profile), rows)
