"""The deployed graph, its runtimes, export and prediction."""
