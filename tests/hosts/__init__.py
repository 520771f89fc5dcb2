"""Tests inside the programs that host llmretry. Each skips where its host is not installed."""
