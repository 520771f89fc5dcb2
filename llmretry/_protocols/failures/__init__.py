"""What a provider's report of a failure means."""
