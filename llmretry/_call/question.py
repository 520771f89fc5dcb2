"""What a call asks, as far as the runner needs to know: a request for each model, and its reader.

A `Client` asks with a prompt (`asking`), an SDK with a body of its own (`_relay`), and a job with
the requests of a Batch API.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from .._attempt.attempt import Attempt
from .._base.cancel import CancelToken
from .._base.errors import LLMError
from .._base.reply import Reply
from .._http.request import HttpRequest
from .._memory.ledger import Demand
from .._protocols.replies.reader import ResponseReader
from .model import Model
from .route import Terms


class ModelRequest(ABC):
    """The question as it is put to one model. It serves each attempt until it is replaced."""

    terms: Terms
    #: Whether its output goes on from that of the request that it replaced.
    goes_on = False

    @abstractmethod
    def outgoing(self) -> HttpRequest:
        """What one attempt sends. This runs on its worker, because getting a key may block."""

    @abstractmethod
    def reader(self, *, collect_events: bool) -> ResponseReader:
        """A new reader, for the response to one attempt."""

    def demand(self) -> Demand:
        """What it is expected to take of the model's limits. It is asked only if that matters."""
        return Demand(0)

    def result(self, reply: Reply, attempt: Attempt) -> Reply:
        """The call's reply, made from an attempt's. Raises an LLMError if that is of no use."""
        return reply

    def replacement(self, error: LLMError, attempt: Attempt) -> "ModelRequest | None":
        """Another request that mends this failure. It goes at once, and is no retry."""
        return None

    def next_leg(self, attempt: Attempt) -> "ModelRequest | None":
        """The request for the rest, if the server ended this response and said that it has more."""
        return None

    def earlier_output(self) -> Sequence[object]:
        """The output that this request `goes_on` from, for a caller who does not have it."""
        return ()

    def span_attributes(self) -> Mapping[str, object]:
        return {}


class Question(ABC):
    cancel: CancelToken | None = None
    #: "normal", "low", or None to leave it to the client.
    priority: str | None = None

    @abstractmethod
    def request_for(self, model: Model) -> ModelRequest:
        """Raises a ConfigError if this model cannot be asked."""
