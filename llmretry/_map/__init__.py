"""Many calls in one program."""

DEFAULT_CONCURRENCY = 8
