"""What is known of a model: its health, its start times and its limits."""
