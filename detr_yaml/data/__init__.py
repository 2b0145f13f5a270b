"""Data sets as they lie on disk -> one table of samples -> batches."""
