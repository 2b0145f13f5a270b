"""The commands' work. Nothing here names a concrete layer."""
