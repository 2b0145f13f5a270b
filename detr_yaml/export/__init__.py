"""Writing, quantising and checking exports."""
