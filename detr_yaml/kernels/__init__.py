"""Fast forms of two operations. Each is tested against the plain form that it replaces."""
