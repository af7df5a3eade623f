"""Every way of writing to the ledger, against a list of dictionaries."""

import io
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import driftcal
from driftcal.live.ledger.clock import UNSET

WINDOW, PATIENCE = 8, 2
IDS = st.lists(st.sampled_from([1, 2, 3, "1", "b"]), min_size=1, max_size=4)
WAITS = st.sampled_from([0, 0, 1, 3])


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.live = driftcal.LiveCalibrator(WINDOW, unreported="negative")
        self.live.advance(0)
        self.now, self.rows, self.chains, self.early, self.counts = 0, [], {}, {}, Counter()

    def is_open(self, row):
        return self.now <= row["deadline"]

    @rule(ids=IDS, model=st.sampled_from("ab"), window=st.sampled_from([2, 5, WINDOW]), wait=WAITS)
    def issue(self, ids, model, window, wait):
        self.now += wait
        scores = [(len(self.rows) + i) % 7 / 10 + 0.1 for i in range(len(ids))]
        forecasts = self.live.issue(
            ids, scores, time=self.now, model=model, window=window, context={"id": ids}
        )
        for key, q in zip(ids, forecasts, strict=True):
            others = [row for row in self.chains.get(key, []) if self.is_open(row)]
            if same := [row for row in others if row["model"] == model]:
                assert q == same[0]["q"]
                self.counts["reissued"] += 1
                continue
            row = {"model": model, "q": q, "deadline": self.now + window, "y": None, "seen": True}
            if others:
                row |= {"y": others[0]["y"], "seen": others[0]["seen"]}
                self.counts["shadowed"] += 1
            self.chains[key] = [row, *(self.chains[key] if others else [])]
            self.rows.append(row)
            y, heard = self.early.pop(key, (None, None))
            if y is not None and self.now - heard <= PATIENCE:
                row |= {"y": y, "may_come_again": True}
                self.counts["overtaken"] += 1

    @rule(ids=IDS, y=st.sampled_from([0.0, 0.5, 1.0]), revise=st.booleans())
    def resolve(self, ids, y, revise):
        expected = []
        for key in ids:
            verdicts = [self.enter(row, y, revise) for row in self.chains.get(key, [])]
            taken = [verdict for verdict in verdicts if verdict in ("accepted", "revised")]
            expected.append(taken[-1] if taken else verdicts[0] if verdicts else "unknown")
            if not verdicts:
                first, heard = self.early.get(key, (y, self.now))
                is_held = self.now - heard <= PATIENCE and not revise
                self.early[key] = first if is_held else y, self.now
        found = self.live.resolve(ids, [y] * len(ids), time=self.now, revise=revise)
        assert found.verdicts.tolist() == expected
        self.counts.update(expected)

    def enter(self, row, y, revise):
        if row["y"] is None or (self.is_open(row) and row.get("may_come_again") and row["y"] == y):
            verdict = "accepted" if self.is_open(row) else "expired"
        elif row["y"] == y:
            verdict = "duplicate"
        elif revise:
            verdict = "revised" if self.is_open(row) else "expired"
        else:
            verdict = "contradicting"
        if verdict in ("accepted", "revised"):
            row |= {"y": y, "may_come_again": False}
        return verdict

    @rule(ids=IDS, observed=st.booleans())
    def decide(self, ids, observed):
        expected = []
        for key in ids:
            rows = [row for row in self.chains.get(key, []) if self.is_open(row)]
            expected.append("accepted" if rows else "expired" if key in self.chains else "unknown")
            for row in rows:
                row["seen"] = observed
        assert self.live.decide(ids, observed=observed).verdicts.tolist() == expected

    @rule(wait=st.sampled_from([0, 2, 9]))
    def advance(self, wait):
        self.now += wait
        self.live.advance(self.now)
        closed = [row for row in self.rows if not self.is_open(row) and row["seen"]]
        assert sum(self.live.status().models.values()) + self.live.status().skipped >= len(closed)
        if not closed:
            rows = self.live._stream.archive.since(UNSET, 0)[0].rows
            positives = sum((row["y"] or 0) * row["seen"] for row in self.rows)
            assert rows["weight"] @ rows["outcome"].clip(0) == pytest.approx(positives)

    @rule()
    def save_and_load(self):
        driftcal.save(self.live, file := io.BytesIO())
        file.seek(0)
        self.live = driftcal.load(file)

    @invariant()
    def counts_agree(self):
        status, silent = self.live.status(), [row for row in self.rows if row["y"] is None]
        assert status.issued == len(self.rows)
        assert status.resolved == len(self.rows) - len(silent)
        assert status.blocked == sum(not row["seen"] for row in silent)
        assert status.pending == sum(row["seen"] and self.is_open(row) for row in silent)
        deadlines = [row["deadline"] for row in self.rows if self.is_open(row)]
        assert (status.remembered, self.live.next_close) == (
            len(deadlines),
            min(deadlines, default=None),
        )
        assert status.duplicates == self.counts["duplicate"]
        for name in ("reissued", "shadowed", "overtaken", "unknown", "expired", "revised"):
            assert status[name] == self.counts[name], name


@pytest.mark.filterwarnings("ignore")
class TestLedger(Ledger.TestCase):
    settings = settings(max_examples=25, stateful_step_count=30)
