"""A response's bytes, cut into JSON objects."""
