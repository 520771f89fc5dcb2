"""A job's rows, from a file or from Python, and the prompt that each one makes."""
