"""JSON objects in, and a whole reply or an error out."""
