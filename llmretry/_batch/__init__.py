"""Batch jobs over JSON Lines files, which can be stopped at any moment and run again."""

from .run import BatchReport, run_batch

__all__ = ["BatchReport", "run_batch"]
