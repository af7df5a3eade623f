"""live."""

__all__: list[str] = []
