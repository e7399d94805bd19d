"""Libraries that only some features need, imported when one of those is used."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, which the extra distnet[{extra}] brings; "
            f"in distnet's folder, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
