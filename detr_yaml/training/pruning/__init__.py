"""Make a trained model narrower and shallower, as an ordinary edit of its model file."""
