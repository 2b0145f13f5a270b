"""Weights in and out: our checkpoints, other projects' layouts, and carrying either into an edited model."""
