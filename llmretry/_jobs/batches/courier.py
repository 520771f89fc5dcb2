"""Takes one batch to the provider, finds it again, and cleans up after it. It knows no rows.

Each step is in the journal before the provider can act on it. So after a kill or a lost response,
the journal says whether a batch may exist, and one that may is looked for and never sent again.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile

from ..._base.errors import AuthError, ConfigError, LLMError, ProviderError
from ..._call.model import Model, account_headers, origin_of
from ..._protocols.replies.reader import MAX_RESPONSE
from ..._protocols.values import parse_json
from ..._providers.endpoint import resolve
from ..._providers.keys import EnvironmentKey, current_key
from ..stored.journal import Journal
from .channel import Channel
from .submissions import Submission, Submissions
from .vendors import VENDOR_OF
from .vendors.base import BatchState, FileBody, RowResult

#: How many seconds a batch may take to show in the provider's list. No vendor says.
LIST_DELAY = 30.0
#: A create that got no answer is allowed one more request_timeout, but at most this many seconds.
UNANSWERED_GRACE = 300.0
# A create that got a success which could not be read has all but certainly made a batch.
_ACCEPTED_GRACE = 3600.0
# With these statuses, the provider itself says that it has stopped work on a request.
_GAVE_UP = (500, 503, 529)
# Where the rows go with the create, we assume that the provider reads them this fast.
_BYTES_READ_IN_A_SECOND = 1_000_000
_LONGEST_SEND = 24 * 3600.0
_LONGEST_IMPORT = 600.0
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)


class NeverArrived(Exception):
    """The provider does not have a batch that may have been sent, and will not get it now."""


class Courier:
    def __init__(
        self,
        models: Sequence[Model],
        journal: Journal,
        submissions: Submissions,
        folder: Path,
        must_stop: Callable[[], bool],
    ) -> None:
        self._models, self._journal, self._submissions = models, journal, submissions
        self._folder, self._must_stop = folder, must_stop

    @cached_property
    def channel(self) -> Channel:
        """The channel that new batches are sent through."""
        return Channel(self._models[0], self._must_stop)

    def new(self, name: str, rows: int, size: int, ahead: int) -> Submission:
        endpoint = self.channel.model.endpoint
        return Submission(
            name=name,
            began=time.time(),
            provider=endpoint.name if endpoint.is_named else None,
            protocol=endpoint.protocol_name,
            model=endpoint.model,
            origin=origin_of(endpoint),
            account=_account(self.channel.model, name),
            rows=rows,
            size=size,
            ahead=ahead,
        )

    def prepare(self, batch: Submission, rows: FileBody, pause: Callable[[float], None]) -> None:
        """Upload the rows, and note what will help to find the batch. Nothing is bought yet."""
        api = self.channel.api
        self._submissions.add(batch)
        self._journal.commit()
        if uploaded := api.upload(batch.name, rows):
            batch.file, batch.may_have_twin = uploaded.id, uploaded.may_have_twin
            self._keep(batch)
            began, is_ready = time.time(), uploaded.is_ready
            while not is_ready and (waited := time.time() - began) < _LONGEST_IMPORT:
                pause(waited)
                is_ready = api.is_ready(uploaded.id)
        if not api.has_names and (newest := next(api.listed(), None)):
            batch.not_before, batch.strangers = newest.created, [newest.id]

    def create(self, batch: Submission, rows: FileBody) -> None:
        """Buy a batch. After an error, it is still "creating" only if the provider may have it."""
        channel = self.channel
        sending = min(channel.time_to_send(batch.size), _LONGEST_SEND)
        batch.step = "creating"
        batch.sent_by = time.time() + sending * (channel.model.policy.max_retries + 2)
        self._keep(batch, sync=True)
        try:
            batch.id, batch.step = channel.api.create(batch.name, batch.file, rows).id, "running"
        finally:
            batch.sent_by = time.time()
            if batch.id or channel.may_have_arrived:
                batch.grace = 0 if batch.id else _grace_after_failure(channel)
                self._keep(batch)
            else:
                batch.step = "uploading"  # the caller keeps this, together with its rows' release

    def look(self, batch: Submission) -> tuple[Channel, BatchState | None]:
        """The channel that reaches an open batch, and its state, which is None while in doubt."""
        errors: list[LLMError] = []
        for channel in self._channels_to(batch):
            try:
                if batch.id is None:
                    return channel, self._find(batch, channel)
                if _could_be(batch, state := channel.api.poll(batch.id)):
                    return channel, state
            except LLMError as error:
                is_unknown = isinstance(error, ProviderError) and error.status == 404
                if error.transient or not is_unknown:
                    errors.append(error)
                elif self._is_home(batch, channel) and time.time() < batch.sent_by + LIST_DELAY:
                    return channel, None
        raise errors[0] if errors else _out_of_reach(batch)

    def cancel(self, batch: Submission, channel: Channel) -> None:
        assert batch.id is not None
        try:
            channel.api.cancel(batch.id)
        except ProviderError as error:
            if error.status not in (400, 409):
                raise
            return  # it has just ended, or cannot be cancelled yet: the next pass will see which
        batch.is_cancelled = True
        self._keep(batch)

    def note_leftovers(self, batch: Submission, channel: Channel, state: BatchState) -> None:
        """Note what `clean_up` is to delete, and the address and account that it is under."""
        batch.leftovers = [*channel.api.leftovers(state)]
        batch.origin = origin_of(channel.model.endpoint)
        batch.account = _account(channel.model, batch.name)

    def results(self, channel: Channel, state: BatchState) -> Iterator[RowResult | None]:
        """Each line of the results, through a file. None stands for one that cannot be read."""
        for results in state.results:
            with TemporaryFile(dir=self._folder) as file:
                channel.api.download(results, file)
                file.seek(0)
                for line in filter(bytes.strip, iter(partial(file.readline, MAX_RESPONSE), b"")):
                    try:
                        row = channel.api.row(parse_json(line))
                    except _WRONG_SHAPE:
                        row = None
                    yield row

    def clean_up(self, batch: Submission) -> None:
        """Delete what the provider holds of a batch that is collected, or was never bought."""
        channel = next(self._channels_to(batch), None)
        if channel is None or origin_of(channel.model.endpoint) != batch.origin:
            return  # at another server, the same ids may name someone else's files
        stored = [*batch.leftovers, *filter(None, [batch.file])]
        if batch.may_have_twin:
            with _passing_over_refusals():
                stored += channel.api.uploads_named(batch.name)
        for each in dict.fromkeys(stored):
            with _passing_over_refusals():
                channel.api.delete(each)
        batch.step = "closed"
        self._keep(batch)

    def _find(self, batch: Submission, channel: Channel) -> BatchState | None:
        """Look through the whole list for a batch whose id we were never told."""
        api, now = channel.api, time.time()
        # If a run was killed while it sent this, the request has ended by now: we have its lock.
        batch.sent_by = min(batch.sent_by, now)
        would_be_listed = now >= listed_by(batch)
        others = {*batch.strangers, *(each.id for each in self._submissions.all)}
        matches, newest = [], batch.not_before
        for state in api.listed():
            newest = max(newest, state.created)
            if state.id not in others and _could_be(batch, state):
                matches.append(state)
        is_home = self._is_home(batch, channel)
        if would_be_listed and is_home and batch.not_after is None:
            batch.not_after = newest
        for state in matches:
            if api.has_names or (state.has_ended and self._has_our_rows(batch, channel, state)):
                batch.id, batch.step = state.id, "running"
                self._keep(batch)
                return state
        self._keep(batch)
        if any(state.id not in batch.strangers for state in matches):
            return None
        if not is_home:  # this key's list may lack a batch that another key bought
            raise _out_of_reach(batch)
        if would_be_listed:
            raise NeverArrived
        return None

    def _has_our_rows(self, batch: Submission, channel: Channel, state: BatchState) -> bool:
        """Read one id in the results. If there is none to read, the doubt remains."""
        first = next(filter(None, self.results(channel, state)), None)
        if first and not first.id.startswith(batch.name):
            batch.strangers.append(state.id)
        return first is not None and first.id.startswith(batch.name)

    def _channels_to(self, batch: Submission) -> Iterator[Channel]:
        """The channels that may reach a batch, likeliest first. Each key goes to its own host."""
        primary = self._models[0]
        models = [model for model in self._models if origin_of(model.endpoint) == batch.origin]
        if not models and batch.provider:  # the job has moved to another provider
            with suppress(ConfigError):
                endpoint = resolve(f"{batch.provider}:{batch.model}")
                if origin_of(endpoint) == batch.origin:
                    models.append(replace(primary, endpoint=endpoint, given_prices=None))
        models.sort(key=lambda model: _account(model, batch.name) != batch.account)
        tried = set()
        for model in (*models, primary):  # a new address may lead to the same account
            account = _account(model, batch.name)
            is_alike = VENDOR_OF[model.endpoint.protocol_name] == VENDOR_OF[batch.protocol]
            if is_alike and account not in tried:
                tried.add(account)
                try:
                    channel = Channel(model, self._must_stop)
                except ConfigError:
                    continue
                yield channel

    def _is_home(self, batch: Submission, channel: Channel) -> bool:
        """Whether the channel has the very address and key that the batch was sent with."""
        return _account(channel.model, batch.name) == batch.account

    def _keep(self, batch: Submission, *, sync: bool = False) -> None:
        self._submissions.save(batch)
        self._journal.commit(sync=sync)


def listed_by(batch: Submission) -> float:
    """If the provider's list lacks the batch after this time, we take it that it never arrived."""
    reading = 0 if batch.file else batch.size / _BYTES_READ_IN_A_SECOND
    return batch.sent_by + batch.grace + reading + LIST_DELAY


def _grace_after_failure(channel: Channel) -> float:
    """A provider that did not answer may be slow, and so may still be making the batch."""
    if 200 <= channel.status < 300:
        return _ACCEPTED_GRACE
    if channel.status in _GAVE_UP:
        return 0
    return min(channel.time_to_send(0), UNANSWERED_GRACE)


def _could_be(batch: Submission, state: BatchState) -> bool:
    """Whether `state` may be that of our batch, by the best evidence that the provider gives."""
    if state.name:
        return state.name == batch.name
    if state.input_file:
        return state.input_file == batch.file
    if batch.id is not None:
        return state.rows in (0, batch.rows)
    if batch.file is not None:  # ours would show its name or its file
        return False
    is_too_new = batch.not_after is not None and state.created > batch.not_after
    return state.rows == batch.rows and state.created >= batch.not_before and not is_too_new


def _account(model: Model, salt: str) -> str:
    """A hash of the address and the key, which is too short to confirm a guess at the key.

    A key that a function supplies is left out, since it may differ at each call.
    """
    endpoint = model.endpoint
    key = current_key(endpoint.key) if isinstance(endpoint.key, str | EnvironmentKey) else None
    headers = account_headers({**endpoint.account, **endpoint.extra_headers}, tenants=False)
    words = json.dumps([salt, endpoint.base, key, headers])
    return sha256(words.encode()).hexdigest()[:8]


def _out_of_reach(batch: Submission) -> ConfigError:
    return ConfigError(
        f"This client does not find it. It was sent to {batch.model} at {batch.origin}: run once "
        "with that address and a key of the same account to collect it."
    )


@contextmanager
def _passing_over_refusals() -> Iterator[None]:
    """A file may be gone already, or be one that the provider does not let us delete."""
    try:
        yield
    except LLMError as error:
        if error.transient or (isinstance(error, AuthError) and error.status == 401):
            raise
