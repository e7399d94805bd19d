"""A model as an object file, with a C header and a Fortran module.

`graphs` traces it and `folding` computes what the rows do not affect. For each of the `processors`, a `variant`
lowers the graphs onto a `recorder`, and `emission` writes the records as calls. `linking` joins the variants behind
the `entries`, which `declarations` describes.
"""

from .export import export_library

__all__ = ["export_library"]
