"""`export_library`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ...core.arguments import instance
from ...core.arrays import Batch, like_batch, members
from ...core.function import ParametricFunction
from ...summary import sample_input
from ..container import write_atomically
from . import declarations, folding, graphs, linking, processors
from .interface import checked_name

_INPUT_TYPES = ("float32", "float64", "int32", "int64")


def _sample(model: ParametricFunction, input_shape: Any, input_dtype: Any) -> Batch:
    sample = sample_input(input_shape, model.dtype)
    arrays = members(sample)
    given = input_dtype if isinstance(input_dtype, tuple | list) else [input_dtype] * len(arrays)
    dtypes = [model.dtype if each is None else np.dtype(each) for each in given]
    if len(dtypes) != len(arrays) or any(each not in map(np.dtype, _INPUT_TYPES) for each in dtypes):
        raise ValueError(
            f"input_dtype must be one of {_INPUT_TYPES}, or a list with one for each of the {len(arrays)} inputs, "
            f"not {input_dtype!r}"
        )
    return like_batch(sample, [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)])


def export_library(
    model: ParametricFunction,
    folder: str | os.PathLike[str],
    input_shape: Any,
    *,
    gradient: bool = False,
    processor: Any = None,
    input_dtype: Any = None,
) -> None:
    """Write `NAME.o`, `NAME.h` and `NAME.f90` into the folder `NAME`. One rank or every rank may call it.

    `input_shape` is one sample's shape, or a list of shapes for several inputs. `gradient` adds a procedure for the
    gradient with respect to the inputs. By default the code runs on every processor of this machine's architecture.
    """
    instance("model", model, ParametricFunction, "dn.Sequential(...)")
    instance("gradient", gradient, bool, "True")
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    name, variants = checked_name(path.name), processors.variants_for(processor)
    sample, store = _sample(model, input_shape, input_dtype), folding.Store()
    try:
        plans = [graphs.prediction(model, sample, store)]
    except ValueError as error:
        error.add_note(f"input_shape is {input_shape!r}; it is one sample's shape, without the batch axis")
        raise
    if gradient:
        plans.append(graphs.input_gradient(model, sample, plans[0].procedure, store))
    content, workspace_bytes = linking.object_file(name, plans, store, variants)
    described = name, [plan.procedure for plan in plans], workspace_bytes
    write_atomically(path / f"{name}.h", declarations.c_header(*described).encode())
    write_atomically(path / f"{name}.f90", declarations.fortran_module(*described).encode())
    write_atomically(path / f"{name}.o", content)
