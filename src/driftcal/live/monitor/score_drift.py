"""Findings that need no outcomes: drift in the distribution of the scores or of the context.

Rows are pooled in blocks. Each version has two signals: the mean of its scores' log-odds, and the
log of their spread. Each context column has two more: the shares of its values that are missing
and that are new. A block has *moved* if a signal is outside the range of the normal blocks just
before it and at the same time on earlier days, by more than

    max(SURE·max(standard error, usual change from block to block), a minimum jump).

A move ends when the signals return, or once its outcomes have had time to arrive.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from driftcal.core.context import MISSING, MISSING_NUMBER, MODEL
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.versions import Versions
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.model.sources import ANCHOR_ERROR, FEWEST_BLOCKS, LEAST_JUMP, SURE, log_odds_of
from driftcal.live.monitor.finding import (
    MAX_ENDED,
    NO_RATIO,
    Finding,
    place_in_words,
    renamed,
    times_in_words,
)
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require
from driftcal.live.times import DAY, HOUR, SECOND, WEEK
from driftcal.metrics import Estimate

MOST_ROWS = 1024  # Of a block. More are thinned.

_TIME, _IS_NORMAL = range(2)  # The columns of a table of blocks. Its signals follow.
_SIGNALS = slice(2, 4)
_FEWEST_ROWS = 32
_RECENT, _UNTHINNED = 3, 32  # Blocks. Of earlier ones, one an hour is kept.
_MEMORY = 15 * DAY
_SAME_TIME = 1.5 * HOUR
_FIRST_WEEK = 1.8  # The least jump is this much larger until a week's cycle has been seen.
_LEAST_SHARE, _LEAST_SPREAD = 0.35, 0.1
_JUDGED_AFTER = 2  # Windows.
_LEAST_ANCHOR = 0.1  # Beyond the tolerance.


class Block(NamedTuple):
    """Some consecutive forecasts. `raw` has their scores as probabilities."""

    times: Ints
    serials: Ints
    raw: Floats
    context: Floats


@dataclass
class Move:
    """One episode of drift, of a version (by serial) or a column, with its first signals."""

    subject: int | str
    where: dict[str, str]
    since: int
    until: int | None
    usual: list[float]
    seen: list[float]
    errors: list[float]
    is_release: bool


class ScoreDrift(Stored):
    """The recent blocks of each version and each column.

    Attributes:
        familiar: By column, whether each code was in a normal block, or the range of numbers.
    """

    def __init__(self, subgroups: Subgroups, window: int) -> None:
        self._subgroups, self._window = subgroups, window
        self.blocks: dict[int | str, Floats] = {}
        self.familiar: dict[str, Floats] = {}
        self.moves: list[Move] = []

    def add(self, block: Block) -> None:
        """Take in the next block."""
        end = int(block.times.max())
        for subject, signals, errors in self._measure(block):
            found, move = self._detect(subject, block, signals, errors), self._open_move(subject)
            past = self._past_of(subject)
            if found and move and end - move.since >= _JUDGED_AFTER * self._window:
                found, past = None, past[past[:, _TIME] >= move.since]
                past[:, _IS_NORMAL] = True
            if found and not move:
                self.moves.append(found)
            elif move and not found:
                move.until = int(block.times.min())
            if isinstance(subject, str) and not found:
                self._note_values(subject, block.context)
            self.blocks[subject] = _with_block(past, [end, not found, *signals])
        versions = self._subgroups.versions.by_serial
        for move in self.moves:  # A version that is no longer used.
            last = self.blocks[move.subject][-1, _TIME] if move.until is None else math.inf
            if end - last > self._window or (last < math.inf and self._is_gone(move.subject)):
                move.until = int(last)
        self.blocks = {s: b for s, b in self.blocks.items() if isinstance(s, str) or s in versions}
        for move in [each for each in self.moves if each.until is not None][:-MAX_ENDED]:
            self.moves.remove(move)

    def findings(self, newest: Block | None) -> list[Finding]:
        """All moves, including what the newest forecasts show before they fill a block."""
        moves = list(self.moves)
        if newest is None:
            return list(map(_finding, moves))
        for subject, signals, errors in self._measure(newest):
            found, move = self._detect(subject, newest, signals, errors), self._open_move(subject)
            if found and not move:
                moves.append(found)
            elif move and not found:
                moves[moves.index(move)] = dataclasses.replace(move, until=int(newest.times.min()))
        return list(map(_finding, moves))

    def rename(self, names: dict[str, str]) -> None:
        """Rename context columns."""
        subjects: dict[int | str, str] = dict(names.items())
        self.blocks = {subjects.get(s, s): blocks for s, blocks in self.blocks.items()}
        self.familiar = {names.get(name, name): known for name, known in self.familiar.items()}
        for move in self.moves:
            move.subject = subjects.get(move.subject, move.subject)
            move.where = renamed(move.where, names)

    def _is_gone(self, subject: int | str) -> bool:
        return isinstance(subject, int) and subject not in self._subgroups.versions.by_serial

    def _open_move(self, subject: int | str) -> Move | None:
        return next((m for m in self.moves if m.subject == subject and m.until is None), None)

    def _past_of(self, subject: int | str) -> Floats:
        """A subject's earlier blocks. A new version is compared with its parent's."""
        versions = self._subgroups.versions.by_serial
        while isinstance(subject, int) and subject not in self.blocks and subject in versions:
            subject = versions[subject].parent
        return self.blocks.get(subject, np.empty((0, 4)))

    def _measure(self, block: Block) -> list[tuple[int | str, Floats, Floats]]:
        """Each subject that has enough rows, with its two signals and their standard errors."""
        found: list[tuple[int | str, Floats, Floats]] = []
        z, vocabulary = log_odds_of(block.raw), self._subgroups.vocabulary
        for serial in sorted(set(block.serials.tolist())):
            own = z[block.serials == serial]
            if own.size >= _FEWEST_ROWS and not self._is_gone(serial):
                spread = float(own.std())
                signals = np.array([own.mean(), math.log(spread + _LEAST_SPREAD)])
                found.append((serial, signals, np.array([spread, 1.0]) / math.sqrt(own.size)))
        for name, values in zip(vocabulary.kinds, block.context.T, strict=True):
            if values.size >= _FEWEST_ROWS and name not in vocabulary.dropped:
                given, known = self._given(name, values), self.familiar.get(name)
                if known is None:
                    n_new = 0
                elif name in vocabulary.categories:
                    n_new = given.size - int(known[given[given < known.size].astype(int)].sum())
                else:
                    n_new = int(((given < known[0]) | (given > known[1])).sum())
                shares = np.array([values.size - given.size, n_new]) / values.size
                found.append((name, shares, np.sqrt(shares * (1 - shares) / values.size)))
        return found

    def _given(self, name: str, values: Floats) -> Floats:
        category = self._subgroups.vocabulary.categories.get(name)
        missing = category.code_of(MISSING, 0, False) if category else MISSING_NUMBER
        given: Floats = values[(values != NOT_GIVEN) & (values != missing)]
        return given

    def _note_values(self, name: str, context: Floats) -> None:
        vocabulary, known = self._subgroups.vocabulary, self.familiar.get(name, np.empty(0))
        given = self._given(name, context[:, list(vocabulary.kinds).index(name)])
        if name in vocabulary.categories:
            if n_new := len(vocabulary.categories[name].names) - known.size:
                known = np.append(known, np.zeros(n_new))
            known[given.astype(int)], self.familiar[name] = 1.0, known
        elif given.size:
            ends = np.append(known, np.sort(given)[[given.size // 10, -1 - given.size // 10]])
            self.familiar[name] = np.array([ends.min(), ends.max()])

    def _detect(
        self, subject: int | str, block: Block, signals: Floats, errors: Floats
    ) -> Move | None:
        """The move that a block would begin, if it has moved."""
        past, is_column = self._past_of(subject), isinstance(subject, str)
        normal, end = past[past[:, _IS_NORMAL] > 0], int(block.times.max())
        if len(normal) < FEWEST_BLOCKS:
            return None
        usual = np.sort(normal[-_RECENT:, _SIGNALS], axis=0)[_RECENT // 2]
        least = _LEAST_SHARE if is_column else LEAST_JUMP
        if np.abs(signals - usual).max() <= least:
            return None
        lags = end - past[:, _TIME]
        near = np.clip(np.median(np.diff(past[:, _TIME])), _SAME_TIME, DAY / 2)
        is_alike = (lags > near) & ((lags + near) % DAY < 2 * near)
        # What moved and came back a day or a week ago is a cycle.
        is_cycle = np.minimum(np.abs(lags - DAY), np.abs(lags - WEEK)) < near
        move = self._open_move(subject)
        is_cycle &= past[:, _TIME] < (move.since if move else end)
        alike = np.vstack([usual, past[is_alike & (past[:, _IS_NORMAL] > 0) | is_cycle, _SIGNALS]])
        beyond = np.maximum(
            signals - alike.max(axis=0), (alike.min(axis=0) - signals) * (not is_column)
        )
        least *= 1.0 if lags[0] >= WEEK else _FIRST_WEEK
        if (beyond <= np.maximum(SURE * np.maximum(errors, _usual_change(normal)), least)).all():
            return None
        versions, times = self._subgroups.versions, block.times
        if isinstance(subject, str):
            where = {subject: MISSING}
        else:
            where = {MODEL: versions.by_serial[subject].name} if versions.n_made > 1 else {}
            times = times[block.serials == subject]
        facts = usual.tolist(), signals.tolist(), errors.tolist(), subject not in self.blocks
        return Move(subject, where, int(times.min()), None, *facts)

    def to_state(self) -> State:
        moves = list(map(dataclasses.asdict, self.moves))
        settings = {
            "subjects": list(self.blocks),
            "columns": list(self.familiar),
            "moves": moves,
        }
        arrays = [*self.blocks.values(), *self.familiar.values()]
        return State("part", settings, {str(i): each.copy() for i, each in enumerate(arrays)})

    def restore(self, state: State) -> None:
        subjects, columns = state.settings["subjects"], state.settings["columns"]
        self.blocks = {s: state.array(str(i), float, (None, 4)) for i, s in enumerate(subjects)}
        for i, name in enumerate(columns, len(subjects)):
            self.familiar[name] = state.array(str(i), float, (None,))
        self.moves = [Move(**facts) for facts in state.settings["moves"]]
        is_known = (move.until is not None or move.subject in subjects for move in self.moves)
        require(all(is_known), "a finding is invalid")


def with_anchors(
    moved: list[Finding],
    anchors: dict[int, float],
    versions: Versions,
    settings: Settings,
    now: int,
) -> list[Finding]:
    """Add to the findings how far the model has rescaled each new version's scores."""
    moved = list(moved)
    for serial, anchor in anchors.items():
        version = versions.by_serial.get(serial)
        if not version or abs(anchor) <= math.log1p(settings.tolerance) + _LEAST_ANCHOR:
            continue
        where, ended = {MODEL: version.name}, version.born + _JUDGED_AFTER * settings.window
        text = (
            f"Its odds are multiplied by {math.exp(anchor):.2g}, until its outcomes say otherwise."
        )
        own = [each for each in moved if each.where == where]
        if own and own[0].since * SECOND - version.born < settings.window:
            moved[moved.index(own[0])] = dataclasses.replace(own[0], text=f"{own[0].text} {text}")
            continue
        until = min(ended, version.last_used + settings.window)
        move = Move(serial, where, version.born, until if until < now else None, *_shift(-anchor))
        moved.append(dataclasses.replace(found := _finding(move), text=f"{found.text} {text}"))
    return moved


def _shift(size: float) -> tuple[list[float], list[float], list[float], bool]:
    return [0.0, 0.0], [size, 0.0], [ANCHOR_ERROR * abs(size) / 2, 0.0], True


def _usual_change(normal: Floats) -> Floats:
    """The median change from the block before, or from a day before if that is smaller."""
    times, signals = normal[:, _TIME], normal[:, _SIGNALS]
    later = np.arange(max(len(normal) - _UNTHINNED, 1), len(normal))
    earlier = [later - 1]
    if times[later[0]] - times[0] >= DAY:
        earlier.append(np.minimum(times.searchsorted(times[later] - DAY), later - 1))
    change: Floats = np.median(np.abs(signals[later] - signals[earlier]), axis=1).min(axis=0)
    return change


def _with_block(past: Floats, block: list[Any]) -> Floats:
    is_kept = past[:, _TIME] > block[_TIME] - _MEMORY
    is_kept[-_UNTHINNED:] = True
    if len(past) > _UNTHINNED:
        hours = past[-_UNTHINNED - 1 : -_UNTHINNED + 1, _TIME] // HOUR
        is_kept[-_UNTHINNED] = hours[0] != hours[1] or not past[-_UNTHINNED - 1, _IS_NORMAL]
    return np.vstack([past[is_kept], block])


def _finding(move: Move) -> Finding:
    (first, second), place = np.subtract(move.seen, move.usual), place_in_words(move.where)
    ratio, where = NO_RATIO, move.where
    if isinstance(move.subject, str):
        share, usual = (each[int(second > first)] for each in (move.seen, move.usual))
        what = "was taken over by new values" if second > first else "went missing"
        text = (
            f"The column {move.subject} {what}: in {share:.0%} of forecasts, against {usual:.0%}."
        )
        advice = "Check how that column is filled in. If it has a new name, configure a rename."
    else:
        ratio = Estimate(*np.exp(first + np.array([0, -2, 2]) * move.errors[0]).tolist())
        than = " than the last version's" * move.is_release
        odds = f"{times_in_words(ratio.value)} {'higher' if first > 0 else 'lower'}{than}"
        width = f"{times_in_words(math.exp(second))} {'wider' if second > 0 else 'narrower'}{than}"
        changes = {f"jumped: their odds are {odds}": first, f"spread {width}": second}
        least = min(LEAST_JUMP, max(abs(first), abs(second)))
        what = ", and ".join(words for words, size in changes.items() if abs(size) >= least)
        if move.seen[1] < math.log(1.5 * _LEAST_SPREAD):
            what = f"collapsed to about {1 / (1 + math.exp(-move.seen[0])):.2g}, whatever the event"
        text = f"The model's scores{place} {what}."
        advice = "Check the latest release and the model's inputs."
    until = None if move.until is None else move.until / SECOND
    return Finding("scores", where, ratio, move.since / SECOND, until, 0.0, text, advice, "moved")
