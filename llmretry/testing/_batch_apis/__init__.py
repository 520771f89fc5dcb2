"""The scripted provider's Batch APIs."""
