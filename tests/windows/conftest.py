from ..jobs.conftest import job

__all__ = ["job"]
