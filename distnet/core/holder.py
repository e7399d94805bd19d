"""Any object that holds layers or parameters, seen as a `Parametrized`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from .parametrized import Parametrized


class Holder(Parametrized):
    """An object's parameters are in its `parameters`, and a dict's are its arrays of floats."""

    def __init__(self, held: Any, with_layers: bool = True) -> None:
        self.held, self._with_layers = held, with_layers
        self._attributes = getattr(held, "__dict__", {})  # here, snapshots and conversions of type reach them
        for name, array in self.own_parameters.items():
            if not isinstance(array, np.ndarray) or array.dtype.char not in "fd":
                raise TypeError(f"{type(held).__name__}'s {name!r} must be a float32 or float64 NumPy array")

    def _arrays(self, store: str) -> Any:
        return arrays if isinstance(arrays := getattr(self.held, store, None), Mapping) else {}

    @property
    def own_parameters(self) -> dict[str, np.ndarray]:
        if not isinstance(self.held, dict):
            return self._arrays("parameters")
        return {str(name): x for name, x in self.held.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}

    @property
    def own_buffers(self) -> dict[str, np.ndarray]:
        return self._arrays("buffers")

    def children(self) -> dict[str, Any]:
        held = self.held if self._with_layers else ()
        if isinstance(held, dict | list | tuple):
            items = held.items() if isinstance(held, dict) else enumerate(held)
        else:
            slots = (name for kind in type(held).__mro__ for name in vars(kind).get("__slots__", ()))
            items = ({name: getattr(held, name, None) for name in slots if name[:2] != "__"} | self._attributes).items()
        contents: Any = SimpleNamespace({str(name): value for name, value in items})
        return Parametrized.children(contents)


def as_parametrized(model: Any, earlier: Any = None) -> Parametrized:
    """`earlier` is returned if it still serves, since an optimizer knows a model by its parts."""
    if isinstance(model, Parametrized):
        return model
    if isinstance(earlier, Holder) and earlier.held is model:
        return earlier
    if isinstance(model, type) or not ((holder := Holder(model)).own_parameters or holder.children()):
        raise TypeError(
            f"model must be a dn.ParametricFunction, such as dn.Sequential(...), or hold layers or a dict of "
            f"parameters, not {type(model).__name__}"
        )
    return holder
