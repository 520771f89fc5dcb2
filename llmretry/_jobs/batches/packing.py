"""Writes the next rows of the queue to a file, as many as one batch may have."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, NamedTuple

from ..._base.errors import BadRequest, ConfigError
from ..._protocols.requests.estimate import estimate_tokens
from ..report import Stop
from ..stopping import Stopped
from ..work import Work
from .allowance import Allowance
from .rows import body_of, request_after
from .submissions import Submissions
from .vendors.base import BatchApi, FileBody

_WRAPPING = 1000  # bytes that a vendor's form puts around the rows, at most


class Packed(NamedTuple):
    places: "array[int]"
    rows: FileBody
    #: The budget that kept the next row out, if one did.
    spent: Stop | None


@dataclass
class Packer:
    _work: Work
    _submissions: Submissions
    _queue: deque[int]
    _must_stop: Callable[[], bool]

    def pack(
        self,
        api: BatchApi,
        name: str,
        file: IO[bytes],
        allowance: Allowance,
        size: int,
        *,
        is_alone: bool,
    ) -> Packed:
        """Take rows from the queue up to `size` bytes. A batch that `is_alone` takes at least one.

        A row's id is the batch's `name` and its position. One that cannot be sent fails here.
        """
        work, queue = self._work, self._queue
        model, places, spent, written = work.settings.primary, array("i"), None, 0
        most = api.terms.most_bytes - _WRAPPING
        while queue and len(places) < api.terms.most_rows:
            if self._must_stop():
                raise Stopped
            row = work.rows[queue[0]]
            past = self._submissions.past_of((work.settings.fingerprint(row), str(row.id)))
            try:
                request = request_after(past, work.settings.request_of(row), model)
                body = body_of(request, past, model)
            except ConfigError as error:  # such as a file that is missing
                work.record(queue.popleft(), error)
                continue
            before, after = api.around(f"{name}-{len(places)}")
            before = api.separator + before if places else before
            length = len(before) + len(body) + len(after)
            if length > most:
                words = f"The request has {length} bytes, and a batch may have {most}."
                work.record(queue.popleft(), BadRequest(words))
                continue
            if (places or not is_alone) and written + length > min(size, most):
                break
            if spent := allowance.take(estimate_tokens(body)):
                break
            file.write(before)
            file.writelines([body] if isinstance(body, bytes) else body)
            file.write(after)
            written += length
            places.append(queue.popleft())
        return Packed(places, FileBody(file, written), spent)
