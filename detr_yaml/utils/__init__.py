"""Errors, logging, files, signals, limits and other helpers that know nothing of detectors."""
