"""A call's arguments, and what every protocol needs to write them as a body."""
