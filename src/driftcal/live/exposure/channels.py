"""The parts of a feed whose reports may have their own delays, or stop on their own.

Channels come in blocks of `BLOCK`. The first block has only all traffic. Each column of context
has one: its commonest values or its quantile bins, and then the rest. The classes come last.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import SAMPLE
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import Sample

BLOCK = 16
WHOLE = 0

RowChannels = NDArray[np.uint8]
"""For each row, its channel in each block but the last."""


class Channels(NamedTuple):
    """The channels of a stream.

    Attributes:
        keys: For each column, the codes of its values or the edges of its bins, padded with NaN.
        slot_of: Each class's channel in the last block. Rare classes share one.
        is_negative: Whether silence means a negative, so that only positives count as reports.
    """

    keys: Floats
    is_number: NDArray[np.bool_]
    slot_of: Ints
    is_negative: bool

    @property
    def n_slots(self) -> int:
        """How many channels the classes take."""
        return min(self.slot_of.size, BLOCK)

    @property
    def first_class(self) -> int:
        """The first channel of the last block."""
        return BLOCK * (1 + len(self.keys))

    def of_rows(self, context: Floats) -> RowChannels:
        """Each row's channel in each block."""
        row_channels = np.zeros((len(context), 1 + len(self.keys)), np.uint8)
        if len(self.keys):
            _assign_channels(row_channels, context, self.keys, self.is_number)
        return row_channels

    def slots_of(self, outcomes: Floats) -> Ints:
        """The slot of each outcome's class, or -1 where that is no report."""
        if self.is_negative:
            return 2 * (outcomes > 0) - 1
        of_class = np.append(-1, self.slot_of)
        return of_class.take((outcomes + (0.5 - SILENT)).astype(np.int64))

    def names(self) -> list[tuple[int, int] | None]:
        """What each channel is in any later choice of channels: a column and a code, if anything.

        All traffic is in column -1, and the classes in column -2.
        """
        names: list[tuple[int, int] | None] = [(-1, 0), *[None] * (BLOCK - 1)]
        for column, keys in enumerate(self.keys.tolist()):
            is_named = [key == key and not self.is_number[column] for key in keys]
            names += [(column, int(k)) if n else None for k, n in zip(keys, is_named, strict=True)]
            names.append(None)
        classes = (np.flatnonzero(self.slot_of == slot) for slot in range(self.n_slots))
        is_known = not self.is_negative
        return names + [(-2, int(k[0])) if k.size == 1 and is_known else None for k in classes]


def channels_of(
    sample: Sample, is_number: list[bool], is_hidden: list[bool], is_negative: bool
) -> Channels:
    """The channels that suit a sample. A hidden column has only one."""
    keys = np.full((len(is_number), BLOCK - 1), np.nan)
    for column, values in enumerate(sample.thinned(SAMPLE).context.T):
        values = values[np.isfinite(values) & (not is_hidden[column])]
        if is_number[column]:
            ranks = np.arange(1, BLOCK if values.size else 1) * values.size // BLOCK
            own = np.unique(np.sort(values)[ranks])
        else:
            codes, firsts, counts = np.unique(values, return_index=True, return_counts=True)
            own = codes[np.lexsort((firsts, -counts))[: BLOCK - 1]]
        keys[column, : own.size] = own
    n_classes = max(sample.scores.shape[1], 2)
    slot_of = np.arange(n_classes)
    if n_classes > BLOCK:
        outcomes = sample.rows["outcome"]
        counts = np.bincount(outcomes[outcomes != SILENT].astype(np.int64), minlength=n_classes)
        slot_of[np.argsort(-counts, kind="stable")] = np.minimum(slot_of, BLOCK - 1)
    return Channels(keys, np.array(is_number, bool), slot_of, is_negative)


@with_fixed_types
@loop_kernel
def _assign_channels(
    row_channels: RowChannels, context: Floats, keys: Floats, is_number: NDArray[np.bool_]
) -> None:
    for row in range(len(context)):
        for column in range(len(keys)):
            value, own, place = context[row, column], keys[column], 0
            if is_number[column]:
                for step in (8, 4, 2, 1):
                    place += step * (value >= own[place + step - 1])
            else:
                place = BLOCK - 1
                for j in range(BLOCK - 1):
                    place = j if value == own[j] else place
            row_channels[row, 1 + column] = place
