"""Reading the names of segments, model versions and categories."""

import unicodedata

import numpy as np
import pyarrow as pa

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.evaluate.replaying.log import Names
from driftcal.tables.messages import quoted, warn
from driftcal.tables.values.cells import Cells

_NAMES_COMPARED = 10_000


class NameReader:
    """Normalises names, and warns once if two differ only in case or a final full stop."""

    def __init__(self) -> None:
        self._spellings: dict[tuple[str, str], str] = {}
        self.has_warned = False

    def read(self, cells: Cells) -> pa.Array:
        """Each cell's name, which is empty for a blank."""
        texts, codes = cells.distinct()
        names = [unicodedata.normalize("NFC", text) for text in texts]
        is_short = np.array([len(name) <= MAX_NAME_LENGTH for name in names])
        cells.require(is_short[codes], f"a name may have at most {MAX_NAME_LENGTH} characters")
        self._warn_of_lookalikes(cells.column, names)
        return pa.array(names, pa.string()).take(codes)

    def _warn_of_lookalikes(self, column: str, names: list[str]) -> None:
        """A name such as "ACME" beside "Acme." may be a typo, or may be a case-sensitive id."""
        if self.has_warned:
            return
        for name in names[: _NAMES_COMPARED - len(self._spellings)]:
            first = self._spellings.setdefault(
                (column, unicodedata.normalize("NFKC", name).casefold().rstrip(".")), name
            )
            if first != name:
                self.has_warned = True
                both = f"{quoted(first)} and {quoted(name)}"
                warn(f"{both} in {quoted(column)} count as different names")
                return


def as_names(column: pa.Array) -> Names:
    """An array of Python strings, in which equal strings are one object."""
    coded = column.dictionary_encode()
    return np.array(coded.dictionary.to_pylist(), object).take(np.asarray(coded.indices))
