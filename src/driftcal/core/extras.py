"""The message for a library that a feature needs and that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str = "") -> Iterator[None]:
    """Wraps the imports that `extra` provides, for a feature or the integration of that name."""
    try:
        yield
    except ImportError as error:
        feature = feature or f"driftcal.integrations.{extra}"
        raise ImportError(
            f"{feature} needs the extra driftcal[{extra}] ({error}): "
            f'in a checkout of driftcal, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
