"""The description of every request field and parameter, by name.

They appear in the OpenAPI document, and in errors after the words "it must be".
"""

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.live.ledger.vocabulary import MAX_COLUMNS
from driftcal.live.settings import MAX_GOALS
from driftcal.live.steering import MAX_REASON
from driftcal.serve.limits import MAX_CLASSES, MAX_EVENTS, MAX_MAPS_LISTED

TIME_FORMAT = "seconds since 1970 or ISO 8601 text"
_NAME_FORMAT = f"text of at most {MAX_NAME_LENGTH} characters or a 64-bit integer"

DESCRIPTIONS = {
    # Events.
    "events": f"a list of at most {MAX_EVENTS:,} events",
    "id": f"the forecast's id, as text of 1 to {MAX_ID_LENGTH:,} characters or a 64-bit integer",
    "p": "the model's raw score: a probability from 0 to 1, or in a stream created with "
    f"multiclass `inputs`, a list of 2 to {MAX_CLASSES:,} numbers",
    "q": "the forecast that was served: a probability, or in a multiclass stream a list of them",
    "y": "the outcome: a boolean or a number from 0 to 1, or in a multiclass stream a class index",
    "time": f"the time of the event (by default now), as {TIME_FORMAT}",
    "segment": f"the name of a segment, as {_NAME_FORMAT}",
    "model": f"the name of a model version, as {_NAME_FORMAT}",
    "context": f"an object of at most {MAX_COLUMNS} columns, each a number, a boolean, null, or "
    f"text of at most {MAX_NAME_LENGTH} characters. A number with a decimal point makes a numeric "
    "column, and an integer a categorical one",
    "window": 'how long an outcome may take, in seconds or as text such as "90s", "72h" or "400d"',
    "sample_weight": "the number of identical events that this one counts as, 0 or more",
    "sampling_weight": "1 over the probability that the event was sampled, so at least 1",
    "observed": "a boolean: false if a decision, such as blocking an order, hides the outcome",
    "propensity": "the probability that the outcome would be observed, from 0 to 1",
    # Options of a batch of events.
    "numbers": "a list of the context columns whose integers are numeric, not categorical",
    "revise": "a boolean: true if these outcomes replace earlier ones",
    "with_map": "a boolean: true to forecast from the numbered map in force, and return its id",
    "sender": "a unique name for the sender, of 1 to 64 characters, given with `sequence`",
    "sequence": "an integer that rises with each of the sender's requests, given with `sender`",
    # Settings.
    "unreported": 'how to treat a forecast that gets no outcome: "ignore" or "negative"',
    "keep_rate": "the share of negatives kept in the model's training data, above 0 and at most 1",
    "inputs": 'the kind of score: "binary", or for a multiclass stream "logits" or "probabilities"',
    "watch": "a list of the context columns that are monitored, but never change a forecast",
    "odds_within": "the lowest and highest factor on a score's odds, such as [0.5, 2], or null",
    "goals": f"an object of at most {MAX_GOALS} named goals, whose thresholds are published with "
    'each map, such as {"review": {"alert_rate": 0.02}}',
    "expect_late": "a boolean: true if the window defines the outcome, so late reports are normal",
    "rename": 'an object from old to new names of context columns, such as {"country": "geo"}',
    "drop": "a list of the context columns to forget, and to ignore from now on",
    # Changes and queries.
    "reason": f"a note for the audit trail, of at most {MAX_REASON:,} characters",
    "since": f"the start of the period, as {TIME_FORMAT}",
    "until": f"the end of the period, as {TIME_FORMAT}",
    "where": 'a JSON object that selects a subgroup by "model", "class" or context columns, such '
    'as {"country": "FR"}',
    "values": 'an object of categorical columns and the values to erase, such as {"user": "u-17"}',
    "ids": f"a list of at most {MAX_EVENTS:,} ids of open forecasts",
    "budget": "the number of forecasts that can be labelled, at least 1",
    "ended": "a boolean: true to include findings that have ended",
    "threshold": "the lowest forecast that is acted on",
    "precision": "the lowest acceptable precision",
    "recall": "the lowest acceptable recall",
    "false_positive_rate": "the highest acceptable false positive rate",
    "alert_rate": "the highest acceptable share of forecasts that are acted on",
    "confidence": "the required probability that the goal is met, by default 0.95",
    # Maps.
    "map": "the id of a numbered map",
    "at": f"a time at which the wanted map was in force, as {TIME_FORMAT}",
    "before": "a map id: only older maps are listed",
    "limit": f"the number of maps to list, at most {MAX_MAPS_LISTED:,}",
    "if-none-match": "the `ETag` of an earlier response, to get 304 if the map has not changed",
}
