"""Declaring, merging and parsing options: the one source of defaults, --help and docs/options.md."""
