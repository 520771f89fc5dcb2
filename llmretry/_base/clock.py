"""The one clock that every deadline is measured on. Call it as ``clock.now()``.

``freezegun`` replaces ``time.monotonic`` for some threads and not for others, so that a deadline
set by one would never come, or come at once, on another. It leaves ``clock_gettime`` alone.
"""

import sys
import time
from functools import partial

if sys.platform == "win32":
    # Before Python 3.13, `monotonic` moves in steps of 16 ms there. This one is also the same in
    # every process, and the partial hides it from freezegun.
    now = partial(time.perf_counter)
else:
    now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
