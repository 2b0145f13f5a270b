"""Matching and set losses, over padded targets and stacked layers."""
