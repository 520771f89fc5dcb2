"""Benchmarks, run as ``python -m tests.bench.NAME``: speed, wide, faults and report.

Every server here is our own, on loopback. No provider is called.
"""

PROTOCOLS = ("chat", "responses", "anthropic", "gemini")
