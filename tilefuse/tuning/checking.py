"""Whether two kernels computed the same result, though they may have summed in different orders."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_TOLERANCE = 2**-6  # two steps of a bfloat16, to which an epilogue may round whatever its result's type
_TOLERANCE_8_BIT = 2**-2  # one step of an e5m2
_OUTLIERS = 1e-4  # an epilogue such as `x > 0` jumps for the few sums that lie on its edge
_SAMPLE = 4099


def agree(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two flat arrays agree. Most elements have the same bits, so only the others are converted."""
    bits = f"u{found.itemsize}" if found.itemsize <= 8 else found.dtype
    places = np.flatnonzero(found.view(bits) != expected.view(bits))
    if not places.size:
        return True
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        ours, theirs = found[places].astype(wide), expected[places].astype(wide)
        unwritten = (found[places].view(np.uint8).reshape(places.size, -1) == 0xFF).all(axis=1)
        if (unwritten & np.isnan(ours) & ~np.isnan(theirs)).any():
            return False
        sample = np.abs(expected[:: max(1, expected.size // _SAMPLE)].astype(wide))
        finite = sample[np.isfinite(sample)]
        typical = float(finite.mean()) if finite.size else 0.0
        tolerance = _TOLERANCE_8_BIT if found.itemsize == 1 else _TOLERANCE
        close = np.isclose(ours, theirs, rtol=tolerance, atol=_TOLERANCE * typical, equal_nan=True)
    return bool(np.count_nonzero(~close) <= _OUTLIERS * found.size)
