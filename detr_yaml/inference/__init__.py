"""The deployed graph, its runtimes, the loop from images to boxes, and results."""
