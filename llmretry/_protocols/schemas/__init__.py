"""JSON Schemas: what each vendor accepts, and the check of a typed answer."""
