"""The C header and the Fortran module. Both only declare, so the object file is all that a program links."""

from collections.abc import Iterator, Sequence

from .interface import Argument, Procedure

_TYPES = {
    "float32": ("float", "real", "c_float"),
    "float64": ("double", "real", "c_double"),
    "int32": ("int32_t", "integer", "c_int32_t"),
    "int64": ("int64_t", "integer", "c_int64_t"),
    "bool": ("bool", "logical", "c_bool"),
}
_PURPOSES = {
    "predict": "The model's output for each row.",
    "gradient": "For each row, the gradient of sum(y * y_gradient) with respect to x.",
}
_MOST_FORTRAN_AXES = 14


def _constants(name: str, procedures: Sequence[Procedure], workspace_bytes: int) -> dict[str, int]:
    sizes = {f"{name}_{x.name}_size": x.size for x in procedures[0].arguments}
    return sizes | {f"{name}_workspace_bytes": workspace_bytes}


def _c_functions(name: str, procedure: Procedure) -> Iterator[str]:
    shapes = (f"{x.name}[rows]{''.join(f'[{size}]' for size in x.shape)}" for x in procedure.arguments)
    arrays = ", ".join(
        f"{'const ' * (x in procedure.inputs)}{_TYPES[x.dtype.name][0]} *{x.name}" for x in procedure.arguments
    )
    yield f"/* {_PURPOSES[procedure.name]}\n   {', '.join(shapes)} */"
    yield f"int {name}_{procedure.name}({arrays}, int64_t rows);"
    yield f"int {name}_{procedure.name}_in({arrays}, int64_t rows, void *workspace);\n"


def c_header(name: str, procedures: Sequence[Procedure], workspace_bytes: int) -> str:
    constants = _constants(name, procedures, workspace_bytes)
    return f"""\
/* A model, compiled by distnet. Link {name}.o and -lm.
   Any number of threads may call at once. No output may overlap another argument.
   A function returns 0, or else a status that {name}_message explains. */
#ifndef {name}_h_included
#define {name}_h_included

#include <stdbool.h>
#include <stdint.h>

/* The numbers in one row, and the size of the workspace that a function ending in _in takes for the call. */
{"\n".join(f"#define {key} {value}" for key, value in constants.items())}

#ifdef __cplusplus
extern "C" {{
#endif

{"\n".join(line for procedure in procedures for line in _c_functions(name, procedure))}
const char *{name}_message(int status);

/* The instruction set that runs on this processor. */
const char *{name}_instructions(void);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _fortran_array(x: Argument, intent: str) -> str:
    _, kind, width = _TYPES[x.dtype.name]
    sizes = x.shape[::-1] if len(x.shape) <= _MOST_FORTRAN_AXES else (x.size,)
    return f"      {kind}({width}), intent({intent}) :: {x.name}({', '.join([*map(str, sizes), '*'])})"


def _fortran_subroutine(name: str, procedure: Procedure) -> str:
    names = [*(x.name for x in procedure.arguments), "rows", "status", "workspace"]
    arrays = (_fortran_array(x, "in" if x in procedure.inputs else "out") for x in procedure.arguments)
    return f"""\
    ! {_PURPOSES[procedure.name]}
    subroutine {name}_{procedure.name}( &
        {", &\n        ".join(", ".join(names[first : first + 6]) for first in range(0, len(names), 6))}) &
        bind(c, name="{name}_{procedure.name}_fortran")
      use, intrinsic :: iso_c_binding, only: c_bool, c_double, c_float, c_int, c_int32_t, c_int64_t
{"\n".join(arrays)}
      integer(c_int), value :: rows
      integer(c_int), intent(out), optional :: status
      real(c_double), intent(inout), optional :: workspace(*)
    end subroutine"""


def fortran_module(name: str, procedures: Sequence[Procedure], workspace_bytes: int) -> str:
    constants = _constants(name, procedures, workspace_bytes)
    constants[f"{name}_workspace_size"] = constants.pop(f"{name}_workspace_bytes") // 8
    return f"""\
! A model, compiled by distnet. This module holds no code: link {name}.o.
! Any number of threads may call at once. Without `status`, an error prints its cause and ends the program.
module {name}
  implicit none

  ! The numbers in one row, and in a workspace.
{"\n".join(f"  integer, parameter :: {key} = {value}" for key, value in constants.items())}

  interface
{"\n\n".join(_fortran_subroutine(name, procedure) for procedure in procedures)}
  end interface
end module
"""
