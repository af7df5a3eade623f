"""Snapshots of the experts, so that a late outcome is scored against what was really forecast.

Step t is filed on the level given by the number of times 2 divides t, and each level is a ring. So
the record thins with age: around a steps back, about one step in every a / depth is still there.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.steps import BLOCK
from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.types import Floats, Ints

_LEVELS = 24
_FEW_EVENTS = 64.0

_PROGRESS = np.dtype(
    [("steps", "i8"), ("weight", "f8"), ("last_weight", "f8"), ("last_batch", "f8")]
)


class History(NamedTuple):
    """Snapshots of the experts, and how much had been learned at each. Empty slots hold inf."""

    snapshots: NDArray[np.float32]
    rows_at: Floats
    weight_at: Floats
    progress: NDArray[np.void]  # One record: steps and weight so far, and the last weights.


def new_history(experts: Floats, depth: int) -> History:
    """A history that holds only the experts' first state."""
    slots = _LEVELS * depth
    history = History(
        np.zeros((slots, *experts.shape), np.float32),
        np.full(slots, np.inf),
        np.full(slots, np.inf),
        np.zeros(1, _PROGRESS),
    )
    history.snapshots[-1], history.rows_at[-1], history.weight_at[-1] = experts, 0, 0
    return history


@formula
def _newest_slot(history: History) -> int:
    depth, level, turn = history.rows_at.size // _LEVELS, 0, history.progress[0]["steps"]
    while level < _LEVELS - 1:
        turn, odd = turn // 2, turn % 2
        if odd:
            break
        level += 1
    return int(level * depth + turn % depth)


@loop_kernel
def remember(history: History, experts: Floats, rows_seen: int, step_weight: float) -> None:
    """Count one more step, and file the experts as it left them."""
    progress = history.progress[0]
    progress["steps"] += 1
    progress["weight"] += step_weight
    progress["last_weight"] = step_weight
    slot = _newest_slot(history)
    history.rows_at[slot], history.weight_at[slot] = rows_seen, progress["weight"]
    snapshot = history.snapshots[slot]
    for expert in range(experts.shape[0]):
        for column in range(experts.shape[1]):
            snapshot[expert, column] = experts[expert, column]


@loop_kernel
def recall(history: History, as_of: int, lag: float) -> int:
    """The snapshot to score: the newest that had seen at most `as_of` rows, or is `lag` old.

    It is never from the first half of the calibrator's life. Experts that knew nothing all forecast
    alike, so scoring them would leave the mix unchanged for a second whole delay.
    """
    if history.rows_at[_newest_slot(history)] <= as_of:
        return _newest_slot(history)
    learned = history.progress[0]["weight"]
    weight = max(learned - lag, learned / 2)
    newest: Any = 0  # Floats from 0 up are in the order of their bits, whose maximum vectorises.
    for slot in range(history.rows_at.size):
        known = (history.rows_at[slot] <= as_of) | (history.weight_at[slot] <= weight)
        newest = max(newest, np.float64(history.weight_at[slot]).view(np.int64) if known else 0)
    for slot in range(history.rows_at.size):
        if np.float64(history.weight_at[slot]).view(np.int64) == newest:
            return slot
    return 0


@formula
def stamp_at(as_of: Ints, row: int, n_seen: int) -> int:
    """When a row was forecast, given no `as_of`, one for the batch, or one a row."""
    return int(as_of[min(row, as_of.size - 1)]) if as_of.size else n_seen


@loop_kernel
def begin_batch(history: History, as_of: Ints, n_seen: int, batch_weight: float) -> float:
    """Note a new batch, and say how old the state that scores its rows may be.

    A batch that is long, or outweighs all before it, counts as a series of steps, each as late as
    its first row. If the batch before was long too, the next map will be in use for as long, so the
    experts must forecast further.
    """
    progress = history.progress[0]
    usual_batch, progress["last_batch"] = min(batch_weight, progress["last_batch"]), batch_weight
    if batch_weight <= min(BLOCK, max(progress["weight"], _FEW_EVENTS)):
        return math.inf
    delay = age_of(history, recall(history, stamp_at(as_of, 0, n_seen), math.inf))
    return float(delay + max(usual_batch / 3 - BLOCK / 2, 0.0))


@formula
def age_of(history: History, slot: int) -> float:
    """The weight learned since a snapshot."""
    return float(history.progress[0]["weight"] - history.weight_at[slot])
