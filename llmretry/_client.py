"""The client: settings in, calls out."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from ._base.errors import ConfigError, LLMError
from ._base.events import Done
from ._base.policy import Policy, PolicyOptions, check_names
from ._base.reply import Reply
from ._base.status_line import StatusLine
from ._call.asking import Asking
from ._call.model import Connections, Model, origin_of
from ._call.runner import OnEvent, Runner, checked_on_event
from ._call.settings import Lineup
from ._http.options import Auth, Cert, ConnectionOptions, Proxies, Verify
from ._map import DEFAULT_CONCURRENCY
from ._memory.memory import Memory
from ._protocols.base import ProtocolName
from ._protocols.requests.messages import Prompt
from ._protocols.requests.request import Output, Request, RequestOptions, Tools
from ._providers.endpoint import Endpoint, resolve
from ._providers.keys import ApiKey
from ._stream import Stream

T = TypeVar("T")
MemoryPlace = str | os.PathLike[str] | Literal[False] | None
Priority = Literal["normal", "low"] | None


class ClientOptions(PolicyOptions, total=False):
    model: str
    api_key: ApiKey
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    streaming: bool
    fallbacks: "Sequence[Client | str]"
    replicas: "Sequence[Client | str]"
    name: str | None
    memory: MemoryPlace
    requests_per_minute: float | None
    tokens_per_minute: float | None
    priority: Priority
    prices: Mapping[str, float] | None
    on_event: OnEvent | None
    progress: bool


_OPTIONS = tuple(ClientOptions.__annotations__)
_CONNECTION_OPTIONS = ("verify", "cert", "proxies", "auth")


class Client:
    """Calls one model, and its fallbacks. Safe to share between threads and across a fork.

    :param model: ``"provider:model"`` or, with ``protocol``, the model's name as it is.
    :param protocol: ``"chat"``, ``"responses"``, ``"anthropic"`` or ``"gemini"``, for a server
        of your own. It needs ``base_url``, and no key is read from the environment.
    :param base_url: What it means in that protocol's official SDK.
    :param api_key: The key, or a function that is asked for one before each attempt.
    :param headers: Sent with every request, and over our own.
    :param extra_body: Laid over each request to this model, under a call's own ``extra_body``.
    :param verify: ``False``, or the path of the authorities to trust, as in ``requests``.
    :param cert: A client certificate, as in ``requests``.
    :param proxies: Proxies by scheme or host, as in ``requests``.
    :param auth: Sees and may change each attempt's request, as in ``requests``.
    :param streaming: ``False`` sends plain JSON requests.
    :param fallbacks: Clients or model strings to turn to when this model fails.
    :param replicas: The same model at other deployments or keys. A call goes to a healthy one
        that can take it soonest.
    :param name: Labels this client in attempts, events, logs and ``status``.
    :param memory: A directory or a ``redis://`` URL, through which processes share what they learn.
        The default is ``LLMRETRY_MEMORY``. Without that, or with ``False``, nothing is shared.
    :param requests_per_minute: A limit to keep to, besides any that the server states.
    :param tokens_per_minute: The same, for input and output tokens together.
    :param priority: ``"low"`` leaves room at a rate limit for other calls, and waits for its turn
        rather than use a fallback. It is the default in ``map`` and in jobs.
    :param prices: For a million tokens, as in ``{"input": 1.25, "output": 10, "cached": 0.125}``.
    :param on_event: Receives each lifecycle event, on the calling thread.
    :param progress: Shows waits and retries on stderr.
    :param policy: Any field of :class:`Policy`.
    """

    def __init__(
        self,
        model: str,
        *,
        protocol: ProtocolName | None = None,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        verify: Verify = True,
        cert: Cert | None = None,
        proxies: Proxies | None = None,
        auth: Auth | None = None,
        streaming: bool = True,
        fallbacks: "Sequence[Client | str]" = (),
        replicas: "Sequence[Client | str]" = (),
        name: str | None = None,
        memory: MemoryPlace = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        priority: Priority = None,
        prices: Mapping[str, float] | None = None,
        on_event: OnEvent | None = None,
        progress: bool = False,
        **policy: Unpack[PolicyOptions],
    ) -> None:
        self._open(
            resolve(model, protocol, base_url, api_key),
            ConnectionOptions(verify, cert, proxies, auth),
        )
        self._apply(
            headers=headers,
            extra_body=extra_body,
            streaming=streaming,
            fallbacks=fallbacks,
            replicas=replicas,
            name=name,
            memory=memory,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            priority=priority,
            prices=prices,
            on_event=on_event,
            progress=progress,
            **policy,
        )

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a client from a provider file. ``overrides`` are arguments of :class:`Client`."""
        from ._providers.files import load  # it imports YAML and pydantic, which are slow to load

        return cls._from_file(load(path), overrides)

    @classmethod
    def _from_file(cls, file: Any, overrides: Mapping[str, Any]) -> Self:
        endpoint, options = file.resolve(overrides)
        for name in {"fallbacks", "replicas"} & options.keys() - overrides.keys():
            others = options[name]
            options[name] = [o if isinstance(o, str) else cls._from_file(o, {}) for o in others]
        client = cls.__new__(cls)
        connection = {name: options.pop(name) for name in _CONNECTION_OPTIONS if name in options}
        client._open(endpoint, ConnectionOptions(**connection))
        client._apply(**{"memory": None, "name": endpoint.label, **options})
        return client

    def with_options(self, **options: Unpack[ClientOptions]) -> Self:
        """A copy with some settings changed, which shares the connections and what was learned.

        It takes any argument but those of the address and the connections. ``headers`` and
        ``extra_body`` are added, and ``model`` and ``api_key`` are for the same address. With
        ``api_key``, the copy keeps no fallback or replica that is on another key, unless it is
        given them again. It is cheap enough to call for each request.
        """
        client = copy(self)
        client._apply(**options)
        return client

    @property
    def model(self) -> str:
        """The model's name, without its provider."""
        return self._models[0].endpoint.model

    @property
    def policy(self) -> Policy:
        """The deadlines and retry limits."""
        return self._models[0].policy

    @overload
    def complete(
        self,
        prompt: Prompt,
        *,
        output: type[T],
        tools: None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[T]: ...
    @overload
    def complete(
        self, prompt: Prompt, *, output: type[T], tools: Tools, **options: Unpack[RequestOptions]
    ) -> Reply[T | None]: ...
    @overload
    def complete(
        self,
        prompt: Prompt,
        *,
        output: None = None,
        tools: Tools | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[None]: ...
    @overload
    def complete(
        self,
        prompt: Prompt,
        *,
        output: Output,
        tools: Tools | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[Any]: ...
    def complete(self, prompt: Prompt, **options: Any) -> Reply:
        """Return the whole answer, or raise an :class:`LLMError`.

        Nothing is shown until the end, so it also recovers from faults in mid-answer.

        :param prompt: A string, or a list of OpenAI-style message dicts.
        :param options: ``system``, ``tools``, ``tool_choice``, ``output``, ``reask``,
            ``max_tokens``, ``temperature``, ``top_p``, ``stop``, ``seed``, ``reasoning``, ``flex``,
            ``extra_body`` and ``cancel``.
        """
        # Payload is handed over piece by piece only if the status line needs to see it.
        call = self._call(prompt, options, deliver=self._progress, restart=True)
        events = call.events()
        deque(StatusLine(Done).following(events) if self._progress else events, maxlen=0)
        return call.result()

    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: type[T],
        tools: None = None,
        restart: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream[T]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: type[T],
        tools: Tools,
        restart: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream[T | None]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: None = None,
        tools: Tools | None = None,
        restart: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream[None]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: Output,
        tools: Tools | None = None,
        restart: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream[Any]: ...
    def stream(self, prompt: Prompt, *, restart: bool = False, **options: Any) -> Stream:
        """Send the request, and return its events as they come. It takes what `complete` takes.

        If it has to wait for the shared rate limit, it waits only as you read.

        :param restart: Resend even after output has begun, and yield :class:`Restarted` first.
            It is for callers that can take back what they have shown.
        """
        call = self._call(prompt, options, deliver=True, restart=restart)
        return Stream(call, restart=restart, progress=self._progress)

    def map(
        self,
        prompts: Iterable[Prompt],
        concurrency: int = DEFAULT_CONCURRENCY,
        *,
        progress: bool | None = None,
        output: Output | None = None,
        tools: Tools | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generator[Reply | LLMError, None, None]:
        """Complete many prompts at once, and yield a reply or an error for each, in order.

        ``prompts`` is read lazily. A failure that meets every prompt, such as a bad key, stops the
        run and is raised. So is a cancel or Ctrl-C. The answers that had come are yielded first.
        Leaving the loop ends the calls in flight.

        :param progress: Shows a bar on stderr. The default is the client's setting.
        """
        from ._map.map import map_prompts

        request = {**options, "output": output, "tools": tools}
        shown = self._progress if progress is None else progress
        return map_prompts(
            self._models, self._on_event, prompts, concurrency, request, progress=shown
        )

    def status(self) -> list[dict[str, Any]]:
        """What is known of each model, as JSON-safe values: its health, usual start and limits."""
        from ._memory.status import status_of

        return [status_of(model.known, model.name, model.limits) for model in self._models]

    def close(self) -> None:
        """Close the pooled connections. Calls under way finish, and a later call connects anew."""
        for model in self._models:
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        endpoint = self._models[0].endpoint
        return f"<Client {endpoint.model!r}, {endpoint.protocol_name} at {endpoint.base.netloc}>"

    def _call(
        self, prompt: Prompt, options: Mapping[str, Any], *, deliver: bool, restart: bool
    ) -> Runner:
        return Runner(
            self._models,
            Asking(Request(prompt, options), self._models[0]),
            self._on_event,
            deliver=deliver,
            restart=restart,
            retries_shown=self._progress,
        )

    def _open(self, endpoint: Endpoint, connection: ConnectionOptions) -> None:
        self._lineup = Lineup(
            Model(endpoint, Connections(connection, origin_of(endpoint)), Memory())
        )
        self._on_event: OnEvent | None = None
        self._progress = False

    def _apply(self, **options: Any) -> None:
        check_names(options, _OPTIONS, "client option")
        self._on_event = checked_on_event(options.get("on_event", self._on_event))
        self._progress = bool(options.get("progress", self._progress))
        self._lineup = self._lineup.configured(with_models(options))
        self._models = self._lineup.models()


def with_models(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with each client among the fallbacks and replicas given as its models."""
    changed = dict(options)
    for name in options.keys() & {"fallbacks", "replicas"}:
        others = options[name]
        if not isinstance(others, list | tuple) or not all(
            isinstance(other, Client | str) for other in others
        ):
            raise ConfigError(f"{name} must be a list of clients or model strings.")
        changed[name] = [other if isinstance(other, str) else other._models for other in others]
    return changed
