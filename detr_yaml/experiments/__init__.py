"""Commands that study models: info, ablate, compare, benchmark, explain and doctor."""
