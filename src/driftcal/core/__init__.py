"""The contract, input checks, tallies, frozen maps and saved state."""
