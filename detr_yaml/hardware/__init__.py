"""Devices, ranks and graph capture."""
