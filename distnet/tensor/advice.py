"""What a refusal tells the user to write instead."""

import sys

from .errors import is_library

OWN_GRADIENT = "or put this step in a layer with its own output and gradients"
_LOG_SUM = "np.logaddexp.reduce(x, axis, keepdims=True)"
_FORMULAS = {"logsumexp": _LOG_SUM, "softmax": f"np.exp(x - {_LOG_SUM})", "log_softmax": f"x - {_LOG_SUM}"}


def advice_for_scipy() -> str | None:
    """SciPy's functions that are no ufuncs convert their input first, so only the stack tells which was called."""
    frame, advice = sys._getframe(1), None
    while frame.f_back and is_library(frame.f_code.co_filename):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("scipy.special") and name in _FORMULAS:
            advice = f"scipy.special.{name} takes only ordinary arrays here; write {_FORMULAS[name]}"
        elif module.startswith(("scipy.fft", "scipy.linalg")):
            family = module.split(".")[1]
            advice = f"scipy.{family} takes only ordinary arrays; use np.{family}, {OWN_GRADIENT}"
        frame = frame.f_back
    return advice
