// Holds evaluate.mjs to files from `driftcal export --test-vectors`: node check-vectors.mjs FILE...

import { readFileSync } from "node:fs";
import { compile } from "./evaluate.mjs";

for (const file of process.argv.slice(2)) {
  const { map, tolerance, cases } = JSON.parse(readFileSync(file, "utf8"));
  const calibrate = compile(map);
  for (const each of cases) {
    const [got, wanted] = [calibrate(each.score, each.context, each.model), each.forecast].map((q) => [q].flat());
    if (!wanted.every((q, k) => Math.abs(got[k] - q) <= tolerance)) {
      throw new Error(`${file}: got ${got} for ${JSON.stringify(each)}`);
    }
  }
  console.log(`${file}: ${cases.length} cases agree`);
}
