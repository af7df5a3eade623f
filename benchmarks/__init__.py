"""Speed and memory targets, as ratios measured side by side, and the quality studies."""
