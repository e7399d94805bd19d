"""How near two results must be."""

import numpy as np

TOLERANCE = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-11}


def assert_close(found, expected, tolerance=None, name="", floor=0.0):
    """Relative to the largest expected value, since a sum's rounding follows its terms."""
    expected = np.asarray(expected)
    assert np.shape(found) == expected.shape, name
    size = abs(expected[np.isfinite(expected)]).max(initial=floor)
    tolerance = TOLERANCE[found.dtype] if tolerance is None else tolerance
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * size, err_msg=name)
