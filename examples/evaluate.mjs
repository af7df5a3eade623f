// Evaluates any of driftcal's JSON maps, as docs/json-map.md specifies.
//
//   const calibrate = compile(JSON.parse(text));
//   calibrate(0.3, { country: "FR", amount: 49.9 }, "v7");

const clip = (x, low, high) => Math.min(Math.max(x, low), high);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sigmoid = (z) => 1 / (1 + Math.exp(-z));
const scaleOdds = (p, factor) => (factor * p) / (1 - p + factor * p);
const countUpTo = (sorted, x) => sorted.filter((each) => each <= x).length;

function logit(p) {
  const safe = clip(p, 1e-15, 1 - 1e-15);
  return Math.log(safe / (1 - safe));
}

function normalised(weights) {
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function centred(logits) {
  const largest = Math.max(...logits);
  return logits.map((z) => z - largest);
}

function inBucket(table, p) {
  const starts = table.map((_, i) => i * (1 / table.length));
  return table[countUpTo(starts, p) - 1];
}

const linear = ({ knots, values }) => (p) => {
  const i = countUpTo(knots, p);
  if (i === 0 || i === knots.length) return values[Math.max(i - 1, 0)];
  const share = (p - knots[i - 1]) / (knots[i] - knots[i - 1]);
  return values[i - 1] + share * (values[i] - values[i - 1]);
};

const softmax = (map) => (scores) => {
  const logits = centred(map.takes === "probabilities" ? scores.map(Math.log) : scores);
  const raised = logits.map((z) => Math.max(z, Math.log(map.floor)));
  const experts = map.shares.map((share, e) => {
    const head = (z) => map.scales[e] * Math.max(z, -map.bends[e]);
    const tail = (z) => map.tail_scales[e] * Math.min(z + map.bends[e], 0);
    const odds = raised.map((z, k) => Math.exp(head(z) + tail(z) + (map.biases[e][k] ?? 0)));
    return normalised(odds).map((q) => share * q);
  });
  return normalised(scores.map((_, k) => sum(experts.map((q) => q[k])) * (map.class_weights[k] ?? 1)));
};

function margin({ centre, scale, then }) {
  const next = compile(then);
  return (score) => {
    if (Array.isArray(score)) {
      const logits = centred(score).map((z) => z / scale);
      return next(then.takes === "logits" ? logits : normalised(logits.map(Math.exp)));
    }
    const z = (score - centre) / scale;
    const bent = Math.sign(z) * (16.5 - 4.5 ** 2 / (Math.abs(z) - 7.5));
    return next(sigmoid(Math.abs(z) > 12 ? bent : z));
  };
}

// A category's name, or a number's bin. null is a missing value.
function keyOf(value, edges) {
  if (edges === null) return String(value ?? "");
  return value === null || Number.isNaN(value) ? 0 : 1 + countUpTo(edges, value);
}

// Gives a row's entry in one term, if it has one.
function lookUp({ columns, edges, keys, shifts, slopes }) {
  const entries = new Map();
  slopes.forEach((slope, i) => {
    entries.set(JSON.stringify(keys.map((column) => column[i])), { shifts: shifts[i], slope });
  });
  return (row) =>
    columns.every((name) => Object.hasOwn(row, name) && row[name] !== undefined) &&
    entries.get(JSON.stringify(columns.map((name, c) => keyOf(row[name], edges[c]))));
}

function withContext(map) {
  const [curves, terms, newest] = [map.curves.map(compile), map.terms.map(lookUp), map.versions.at(-1)];
  const named = (name) => map.versions.find((version) => version.name === name);
  return (score, context = {}, model = null) => {
    const name = String(model ?? "") || (named("") ?? newest).name;
    const { curve, level, odds } = named(name) ?? newest;
    const entries = terms.map((term) => term({ ...context, model: name })).filter(Boolean);
    const shift = (k) => (level[k] ?? 0) + sum(entries.map((entry) => entry.shifts[k]));
    const factor = (total) => Math.exp(clip(total, -30, 30));
    if (Array.isArray(score)) return normalised(curves[curve](score).map((q, k) => q * factor(shift(k))));

    const c = curves[curve](scaleOdds(score, odds));
    const slope = Math.max(sum(entries.map((entry) => entry.slope)), -0.9);
    const q = scaleOdds(c, factor(shift(0) + slope * clip(logit(c) + level[0] - map.centre, -4, 4)));
    return map.limits ? clip(q, ...map.limits.map((limit) => scaleOdds(score, limit))) : q;
  };
}

const KINDS = {
  linear_map: linear,
  grid_map: linear,
  logistic_map: ({ slope, intercept }) => (p) => sigmoid(slope * logit(p) + intercept),
  bucket_odds_map: ({ multipliers }) => (p) => scaleOdds(p, inBucket(multipliers, p)),
  bucket_rate_map: ({ rates }) => (p) => (inBucket(rates, p) < 0 ? p : inBucket(rates, p)),
  softmax_map: softmax,
  margin_map: margin,
  context_map: withContext,
};

// Turns a parsed map into a function of a score, and of any context and model.
export function compile(map) {
  if ((map.format ?? 1) !== 1 || !Object.hasOwn(KINDS, map.kind)) {
    throw new Error(`cannot evaluate a ${map.kind} of format ${map.format}`);
  }
  return KINDS[map.kind](map);
}
