"""Finding a data set's files, and a reader for each annotation format."""
