"""Fit the new and changed rows of an edited model to the original: the model that its weights came from."""
