"""Fast forms of a few operations. Each is tested against the plain form that it replaces."""
