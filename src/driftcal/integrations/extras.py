"""The message for a library that an integration needs and that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that `extra` provides."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"driftcal.integrations.{extra} needs the extra driftcal[{extra}] ({error}): "
            f'in a checkout of driftcal, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
