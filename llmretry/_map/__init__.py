"""Many calls in one program."""
