"""NumPy's functions in terms of primitives, or of each other. Importing a module here fills the tables.

To add a function, write it with other NumPy functions in the module of its family, under NumPy's argument names.
An argument that it does not name is refused, and `out` is handled for it.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
