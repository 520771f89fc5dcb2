"""A job on disk, which can be stopped at any moment and run again."""
