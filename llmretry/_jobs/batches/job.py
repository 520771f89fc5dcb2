"""A job's rows through a Batch API, from the check of its settings to the end of its round."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ..._base.errors import ConfigError
from ..._call.model import Model
from ..._map.pool import CallPool
from ..report import Stop
from ..settings import Settings
from ..work import Work
from .allowance import committed
from .channel import Channel
from .options import BatchOptions
from .sender import BatchSender
from .submissions import Submissions


def check_settings(settings: Settings, options: BatchOptions) -> None:
    if not options.cancel:
        Channel(settings.primary, lambda: True)  # refuses a provider that has no Batch API
    if settings.request.flex:
        raise ConfigError("A batch is at half price already. Remove flex, or batch_api.")


def send_in_batches(
    work: Work,
    submissions: Submissions,
    models: Sequence[Model],
    pool: CallPool,
    options: BatchOptions,
    folder: Path,
    send_live: Callable[[Collection[int]], Stop | None],
) -> Stop | None:
    """Returns why rows are left unsent, if there is a reason. An error is left in `pool.fatal`."""
    sender = BatchSender(work, submissions, models, options, folder, pool.must_stop)
    sender.run()
    why, pool.breaker.last_error = sender.spent, sender.collector.last_error
    if options.cancel:
        why = "cancel"
    elif sender.is_due and sender.queue and not pool.must_stop():
        options.tell(f"The time to finish by has come: sending {len(sender.queue)} rows live.")
        work.bill.assume_spent(*committed(submissions.of_round()))
        why = send_live(sender.queue)
    elif sender.queue and not (why or options.wait):
        why = "no_wait"
    pool.fatal = pool.fatal or sender.fatal
    if not pool.must_stop():
        sender.end_round_if_over()
    return why
