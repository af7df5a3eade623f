"""A fingerprint of the constants and shapes that give the estimates their meaning."""

import hashlib
import sys

import numpy as np

_PACKAGES = ("driftcal.live.model.", "driftcal.live.exposure.")


def fingerprint() -> str:
    """It changes with any constant or named tuple of the model or the exposure."""
    digest = hashlib.sha256()
    for module in sorted(name for name in list(sys.modules) if name.startswith(_PACKAGES)):
        for name, value in sorted(vars(sys.modules[module]).items()):
            if name.isupper() or (isinstance(value, type) and hasattr(value, "_fields")):
                digest.update(f"{name} {_described(value)}\n".encode())
    return digest.hexdigest()[:16]


def _described(value: object) -> str:
    """Floats are rounded, since machines differ in the last bit of a function."""
    if isinstance(value, np.ndarray | float):
        return " ".join(f"{each:.9g}" for each in np.ravel(value))
    return repr(getattr(value, "_fields", value))
