"""Where a row's score comes from: a model version, in one regime of its scores.

Rows are pooled in blocks of whole periods. A block belongs to one of its version's regimes if the
mean and the spread of its scores' log-odds are both near that regime's:

    |block - regime| ≤ max(SURE·max(usual deviation, standard error), LEAST_JUMP).

Any other block has broken scores, and is left out. A jump becomes a regime once it holds the median
block of two windows. A version that takes over its parent's traffic, or shadows it, faces the same
world, so any jump in its mean score is undone by an `anchor` on its odds.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.versions import NO_VERSION, Versions
from driftcal.live.table import Records

SOURCE = np.dtype(
    [
        ("version", "i8"),
        ("parent", "i8"),  # The source that it inherits from, or -1.
        ("last_seen", "i8"),  # A period.
        ("anchor", "f8"),  # In log-odds.
        ("variance", "f8"),  # Of its error, over what it inherits.
        ("usual", "f8", 2),  # The mean of its blocks' log-odds, and the log of their spread.
        ("deviation", "f8", 2),  # Of those, from block to block. Infinite until they are known.
    ]
)
ROWS_IN_A_BLOCK = 50
SURE, LEAST_JUMP = 5.0, 0.5
RECURRENCES = 3  # A jump that has happened this often is part of the usual.
FEWEST_BLOCKS = 6  # From which a deviation can be estimated.
REGIME_WINDOWS = 2
RELEASE_SPREAD, RELEASE_ODDS = 0.7, 0.5  # Of a release's jump in log-odds, and that there is one.
ANCHOR_WINDOWS = 1 / 8  # Later, a move in a version's scores may be a move in the world.
ANCHOR_ERROR = 0.3  # As a share of the anchor.
TAKEN_OVER = 0.2  # The parent's traffic, as a share of the new version's.
SCORE_CLIP = 1e-7

_BLOCK = np.dtype([("version", "i8"), ("period", "i8"), ("rows", "f8"), ("sums", "f8", 3)])


class Blocks(NamedTuple):
    """Each row's block; and each block's version, last period, two figures and their errors."""

    of_row: Ints
    versions: Ints
    periods: Ints
    figures: Floats
    errors: Floats


def log_odds_of(forecasts: Floats) -> Floats:
    """Of the positive class, or else of the likeliest."""
    top = forecasts[:, 0] if forecasts.shape[1] == 1 else forecasts.max(axis=1)
    clipped = top.clip(SCORE_CLIP, 1 - SCORE_CLIP)
    log_odds: Floats = np.log(clipped / (1 - clipped))
    return log_odds


def blocks_of(rows: Records, z: Floats) -> Blocks:
    """Pool some rows, whose scores have these log-odds."""
    lowest = int(rows["version"].min())
    latest = np.full(int(rows["version"].max()) - lowest + 1, -1)
    blocks = np.zeros(min(rows.size // ROWS_IN_A_BLOCK + latest.size, rows.size), _BLOCK)
    of_row = np.empty(rows.size, np.int64)
    blocks = blocks[: _pool(of_row, blocks, latest, rows, z, lowest)]
    mean, square = (blocks["sums"][:, 1:] / blocks["sums"][:, :1]).T
    spread = np.sqrt((square - mean**2).clip(0))
    figures = np.column_stack([mean, np.log(spread + 0.1)])
    errors = np.column_stack([spread, np.ones(spread.size)]) / np.sqrt(blocks["rows"])[:, None]
    errors[blocks["rows"] < 8] = np.inf  # So few rows do not show their own spread.
    return Blocks(of_row, blocks["version"], blocks["period"], figures, errors)


def match(sources: Records, blocks: Blocks) -> tuple[Ints, NDArray[np.bool_]]:
    """Each block's nearest source, or -1, and whether the block belongs to it."""
    if not sources.size:
        return np.full(blocks.versions.size, -1), np.zeros(blocks.versions.size, bool)
    distances = _distances(blocks.figures[:, None], blocks.errors[:, None], sources)
    distances[blocks.versions[:, None] != sources["version"]] = np.inf
    nearest, least = distances.argmin(axis=1), distances.min(axis=1)
    return np.where(least < np.inf, nearest, -1), least <= 1


def serving(sources: Records, serial: int) -> int:
    """The source that a version was last seen in, or -1."""
    own = np.flatnonzero(sources["version"] == serial)
    return int(own[sources["last_seen"][own].argmax()]) if own.size else -1


def with_sources_of(
    sources: Records, rows: Records, raw: Floats, versions: Versions, before: int, window: int
) -> Records:
    """Renew the regimes, and add those of versions that have rows before a period.

    `window` is in periods, and `raw` has the rows' scores as probabilities.
    """
    z = log_odds_of(raw)
    blocks, sources = blocks_of(rows, z), sources.copy()
    for serial in np.unique(rows["version"][rows["period"] < before]).tolist():
        own = np.flatnonzero(blocks.versions == serial)
        if sources.size and serial not in sources["version"]:
            version = versions.by_serial.get(serial)
            parent = serving(sources, version.parent if version else NO_VERSION)
            parent, is_binary = parent % sources.size, raw.shape[1] == 1
            sources = _released(sources, parent, blocks, own, rows, z, window, is_binary)
        own = own[blocks.periods[own] > blocks.periods[own[-1]] - REGIME_WINDOWS * window]
        sources = _renewed(sources, serial, blocks, own, window)
    return sources


def _renewed(sources: Records, serial: int, blocks: Blocks, own: Ints, window: int) -> Records:
    """Let the regime of a version's median block follow it, or make one if it has lasted."""
    new = np.array([(serial, serving(sources, serial), UNSET, 0, 0, 0, 0)], SOURCE)
    new["usual"], new["deviation"] = _regime(blocks.figures[own], blocks.errors[own])
    known = np.flatnonzero(sources["version"] == serial)
    if not known.size:
        return np.append(sources, new)
    is_unknown = np.isinf(sources["deviation"][known]).all(axis=1)
    is_brief = own.size < FEWEST_BLOCKS or np.ptp(blocks.periods[own]) < window / 2
    if is_brief and not is_unknown.any():  # Part of a cycle would understate the deviation.
        return sources
    distances = _distances(new["usual"], new["deviation"], sources[known])
    alike = own[_distances(blocks.figures[own], blocks.errors[own], new) <= 1]
    if distances.min() <= 1:
        same = known[distances.argmin()]
        sources["usual"][same], sources["deviation"][same] = new["usual"], new["deviation"]
    elif np.ptp(blocks.periods[alike]) >= window:
        parent = sources[new["parent"][0]]
        new["anchor"] = parent["anchor"]
        new["variance"] = ((new["usual"] - parent["usual"]) ** 2).sum()
        return np.append(sources, new)
    return sources


def _released(
    sources: Records,
    parent: int,
    blocks: Blocks,
    own: Ints,
    rows: Records,
    z: Floats,
    window: int,
    is_binary: bool,
) -> Records:
    """Add a new version's first regime. If that is anchored, its parent's stays open to it too."""
    new = sources[[parent, parent]]
    new["version"] = blocks.versions[own[0]]
    new["parent"] = parent
    new["last_seen"] = UNSET
    new["variance"] = 0
    new["usual"][0] = blocks.figures[own[0]]
    errors = np.maximum(blocks.errors[own], blocks.errors[own[0]])
    own = own[_distances(blocks.figures[own], errors, new[:1]) <= 1]
    new["usual"][0] = _regime(blocks.figures[own], blocks.errors[own])[0]
    nearest, belongs = match(sources, blocks)
    is_own = np.isin(np.arange(belongs.size), own)[blocks.of_row]
    is_sound = (belongs & (nearest == parent))[blocks.of_row]
    jump = _jump(rows, z, is_own, is_sound, sources[parent], window) if is_binary else 0.0
    new["anchor"][0] -= jump
    new["variance"][0] = (ANCHOR_ERROR * jump) ** 2
    return np.append(sources, new[: 1 + (abs(jump) > LEAST_JUMP)])


def _distances(figures: Floats, errors: Floats, sources: Records) -> Floats:
    """As a share of the greatest distance that is no jump."""
    allowed = np.maximum(SURE * np.maximum(sources["deviation"], errors), LEAST_JUMP)
    distances: Floats = (np.abs(figures - sources["usual"]) / allowed).max(axis=-1)
    return distances


def _regime(figures: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """The median of some blocks' figures, and a deviation that half of them cannot inflate."""
    usual = np.sort(figures, axis=0)[(len(figures) - 1) // 2]
    if len(figures) < FEWEST_BLOCKS:
        return usual, np.full(2, np.inf)
    gaps = np.abs(figures - usual)
    deviation = np.sort(gaps, axis=0)[len(gaps) * 2 // 5] / 0.524  # The normal's 70th percentile.
    is_out = (gaps > np.maximum(SURE * np.maximum(deviation, errors), LEAST_JUMP)).any(axis=1)
    starts = np.flatnonzero(is_out & ~np.append(False, is_out[:-1]))
    if starts.size >= RECURRENCES:
        largest = np.maximum.reduceat(gaps * is_out[:, None], starts)
        deviation = np.maximum(deviation, np.sort(largest, axis=0)[-RECURRENCES] / (SURE - 2))
    return usual, deviation


def _jump(
    rows: Records,
    z: Floats,
    is_own: NDArray[np.bool_],
    is_sound: NDArray[np.bool_],
    parent: np.void,
    window: int,
) -> float:
    """The posterior mean of how far a new version's log-odds are above its parent's."""
    periods, is_parents = rows["period"], rows["version"] == parent["version"]
    born = periods[is_own.argmax()]
    is_early = periods <= born + ANCHOR_WINDOWS * window
    own, before = is_own & is_early, is_sound & is_early & (periods > born - window)
    weights = rows["weight"]
    beside = weights[is_parents & is_early & (rows["time"] >= rows["time"][own].min())].sum()
    alone = weights[own & (rows["is_shadow"] == 0)].sum()
    if min(beside, alone) > TAKEN_OVER * weights[own].sum() or not before.any():
        return 0.0

    def mean_of(some: NDArray[np.bool_], shift: float) -> tuple[float, float]:
        """The log-odds of some rows' mean forecast, and how far one row's differs on that scale."""
        p = expit(z[some] + parent["anchor"] + shift)
        mean = np.average(p, weights=weights[some])
        variance = np.average((p - mean) ** 2, weights=weights[some])
        return float(logit(mean)), variance / (mean * (1 - mean)) ** 2

    jump, (wanted, spread) = 0.0, mean_of(before, 0.0)
    for _ in range(8):
        jump += mean_of(own, -jump)[0] - wanted
    # A few rows can sway the mean forecast, so the mean log-odds must agree. And they must agree
    # with the parent's last rows too, or else the scores had moved before the release.
    last = before & (periods >= min(periods[before].max(), born) - ANCHOR_WINDOWS * window)
    for some, error in ((before, 0.0), (last, z[before].std() / math.sqrt(last.sum()))):
        shift = np.subtract(*(np.average(z[each], weights=weights[each]) for each in (own, some)))
        jump = float(np.clip(jump, min(shift - error, 0), max(shift + error, 0)))
    noise = parent["deviation"][0] ** 2 + spread / own.sum() + spread / before.sum() + 1e-6
    share = RELEASE_SPREAD**2 / (RELEASE_SPREAD**2 + noise)
    log_odds = math.log(RELEASE_ODDS * math.sqrt(1 - share) + 1e-300) + share * jump**2 / noise / 2
    return float(share * jump * expit(log_odds))


@with_fixed_types
@loop_kernel
def _pool(
    of_row: Ints, blocks: Records, latest: Ints, rows: Records, z: Floats, lowest: int
) -> int:
    n = 0
    for i in range(rows.size):
        row = rows[i]
        place = latest[row["version"] - lowest]
        is_full = place >= 0 and blocks[place]["rows"] >= ROWS_IN_A_BLOCK
        if place < 0 or (is_full and blocks[place]["period"] != row["period"]):
            place, n = n, n + 1
            latest[row["version"] - lowest] = place
        block, of_row[i] = blocks[place], place
        block["version"], block["period"] = row["version"], row["period"]
        block["rows"] += 1
        block["sums"][0] += row["weight"]
        block["sums"][1] += row["weight"] * z[i]
        block["sums"][2] += row["weight"] * z[i] * z[i]
    return n
