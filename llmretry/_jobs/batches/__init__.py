"""Sending a job's rows through a provider's Batch API."""
