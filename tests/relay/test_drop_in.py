"""The same code on an SDK alone and over llmretry: the line only adds recoveries."""

import json
import socket
import time
from codecs import BOM_UTF8
from contextlib import ExitStack
from typing import NamedTuple

import pydantic
import pytest

import llmretry
from llmretry.testing import Call, Cut, Error, Finish, Hang, Pause, Reset, Stall, Status, Thinking

from ..support import both_modes, every_protocol, sse
from .sdks import BREAKS, KEY, MESSAGES, anthropic, ask, causes, dumped, httpx2, openai, underneath

TIMEOUT, SLACK = 0.3, 3
EVERY_SDK = pytest.mark.parametrize("protocol", ["chat", "anthropic", "bedrock", "gemini"])
FAULTS = {
    "hang": Hang(),
    "stall": Stall(),
    "later stall": ["One", Stall()],
    "reset": Reset(),
    "later cut": ["One", Cut()],
    **{str(status): Status(status) for status in (400, 401, 429, 500, 501)},
}


class Run(NamedTuple):
    error: Exception | None
    requests: int
    seconds: float


def run(provider, protocol, http, **options):
    error, began = None, time.monotonic()
    try:
        list(ask(protocol, provider.url, http, **options))
    except BREAKS as caught:
        error = caught
    return Run(error, len(provider.requests), time.monotonic() - began)


def refused_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@EVERY_SDK
@both_modes
@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_raises_the_same_within_the_sdks_limits(
    serve, protocol, streaming, retries, fault
):
    timeout = TIMEOUT if "stall" in fault or fault == "hang" else 30
    options = {"stream": streaming, "timeout": timeout, "retries": retries}
    alone = run(serve(FAULTS[fault]), protocol, None, **options)
    ours = run(serve(FAULTS[fault]), protocol, underneath(), **options)
    assert alone.error and type(ours.error) is type(alone.error)
    assert ours.requests <= retries + 1
    assert ours.seconds < (retries + 1) * TIMEOUT + SLACK
    if fault.isdigit():
        assert ours.requests == alone.requests
    else:
        assert any(isinstance(cause, llmretry.LLMError) for cause in causes(ours.error))


@EVERY_SDK
@both_modes
@pytest.mark.parametrize("fault", [Stall(0.01), Error(), Finish()], ids=repr)
def test_the_sdks_retries_recover_from_what_it_would_miss(serve, protocol, streaming, fault):
    if (protocol, streaming, fault) == ("bedrock", False, Error()):
        fault = Status(424)  # as Bedrock reports it, and which the SDK would not retry
    provider, timeout = serve(fault, "One"), 1 if isinstance(fault, Stall) else 30
    answer = ask(protocol, provider.url, underneath(), stream=streaming, timeout=timeout, retries=1)
    assert ("One" in str(dumped(answer)), len(provider.requests)) == (True, 2)


@EVERY_SDK
@both_modes
@pytest.mark.parametrize("fault", ["hang", "reset", "500"])
def test_a_count_of_ours_replaces_the_sdks_and_never_multiplies(serve, protocol, streaming, fault):
    options = {"stream": streaming, "timeout": TIMEOUT if fault == "hang" else 30}
    alone = run(serve(FAULTS[fault]), protocol, None, retries=0, **options)
    provider = serve(FAULTS[fault])
    ours = run(provider, protocol, underneath(max_retries=1), retries=3, **options)
    provider.wait_for_requests(2)
    assert (type(ours.error), len(provider.requests)) == (type(alone.error), 2)


@pytest.mark.parametrize("kind", [openai.OpenAI, anthropic.Anthropic])
def test_a_stream_that_fails_for_good_raises_where_it_is_made_with_no_further_try(serve, kind):
    tries, http = [], underneath(max_retries=0)
    http.event_hooks["request"].append(tries.append)
    sdk = kind(base_url=serve(Hang()).url, api_key=KEY, timeout=TIMEOUT, http_client=http)
    create = (sdk.chat.completions if kind is openai.OpenAI else sdk.messages).create
    with pytest.raises((openai.APITimeoutError, anthropic.APITimeoutError)):
        create(model="m", messages=MESSAGES, max_tokens=9, stream=True)
    assert len(tries) == 1


@EVERY_SDK
@pytest.mark.parametrize("status", [400, 429, 529])
def test_an_error_inside_a_stream_is_caught_by_the_same_clause(serve, protocol, status):
    alone, ours = (
        run(serve(Error("No", status)), protocol, http, stream=True, retries=0)
        for http in (None, underneath())
    )
    assert isinstance(ours.error, type(alone.error))


def test_googles_sdk_gets_our_retries_unless_it_has_its_own(serve):
    assert run(serve(Status(503)), "gemini", underneath(), stream=False).requests == 6


@EVERY_SDK
def test_a_refused_connection_raises_the_same(protocol):
    def error(http):
        with pytest.raises(BREAKS) as caught:
            list(ask(protocol, refused_url(), http, stream=True, retries=0))
        return caught.type

    assert error(underneath()) is error(None)


def test_the_sdks_timeout_for_connecting_holds():
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(8):  # once its queue is full, it answers no more
            waiting = stack.enter_context(socket.socket())
            waiting.setblocking(False)
            waiting.connect_ex(listener.getsockname())
        url, began = f"http://127.0.0.1:{listener.getsockname()[1]}", time.monotonic()
        timeout = httpx2.Timeout(30, connect=TIMEOUT)
        with pytest.raises(openai.APIConnectionError):
            list(ask("chat", url, underneath(), stream=False, timeout=timeout, retries=0))
    assert time.monotonic() - began < 20


@pytest.mark.parametrize(
    ("ours", "theirs", "window"),
    [
        ({}, None, 60),
        ({}, 600, 600),
        ({}, 7, 7),
        ({"start_timeout": 5}, 7, 5),
        ({"start_timeout": 9}, 7, 7),
        ({"start_timeout": None}, 7, 7),
    ],
)
@pytest.mark.parametrize("protocol", ["chat", "anthropic", "gemini"])
def test_the_sdks_timeout_replaces_our_default_and_the_tighter_holds(
    serve, protocol, ours, theirs, window
):
    events = []
    http = underneath(on_event=events.append, **ours)
    list(ask(protocol, serve("Hi").url, http, stream=True, timeout=theirs))
    assert events[0].timeout == window


def test_with_no_timeout_a_slow_model_gets_its_wider_window(serve, monkeypatch):
    quick = {"start_timeout": TIMEOUT}
    monkeypatch.setattr(
        "llmretry._relay.models.Policy", lambda **given: llmretry.Policy(**quick | given)
    )

    def on_event(event):
        if event.type == "call_ended" and event.outcome != "ok":  # it ends the shared count
            list(ask("chat", provider.url, http, stream=False, messages=quick_prompt))

    quick_prompt = [{"role": "user", "content": "quick"}]
    provider = serve(lambda request: "Hi" if request.prompt == "quick" else [Pause(1), "Hi"])
    http = underneath(on_event=on_event)
    assert run(provider, "chat", http, stream=True)[:2] == (None, 5)


def test_hidden_work_on_bedrock_is_a_pause_like_any_other(serve):
    options = {"stream": True, "timeout": TIMEOUT, "retries": 0}
    ours = run(serve([Thinking(), Stall()]), "bedrock", underneath(), **options)
    assert type(ours.error) is anthropic.APITimeoutError


@pytest.mark.parametrize("protocol", ["chat", "anthropic"])
def test_total_timeout_holds_over_the_sdks_retries(serve, protocol):
    http = underneath(total_timeout=1.5)
    ours = run(serve(Hang()), protocol, http, stream=False, timeout=0.9, retries=9)
    assert (ours.requests, type(ours.error).__name__) == (2, "APITimeoutError")
    assert isinstance(causes(ours.error)[-1], llmretry.TotalTimeout)


@pytest.mark.parametrize("is_stated", [True, False])
def test_no_call_waits_longer_than_its_timeout_for_a_rate_limit(serve, is_stated):
    stated = {"limit": "1", "remaining": "0", "reset": "50s"} if is_stated else {}
    headers = {f"x-ratelimit-{name}-requests": value for name, value in stated.items()}
    provider, http = serve(Status(429, headers=headers, retry_after=50)), underneath()
    for _ in range(5):
        ours = run(provider, "chat", http, stream=False, timeout=0.5, retries=0)
        assert (type(ours.error), ours.seconds < 0.5 + SLACK) == (openai.RateLimitError, True)


@EVERY_SDK
@both_modes
@pytest.mark.parametrize("kind", [KeyError, httpx2.ConnectError])
def test_an_exception_from_on_event_buys_nothing_again(serve, protocol, streaming, kind):
    starts = []

    def on_event(event):
        if event.type == "attempt_started":
            starts.append(event)
            raise kind("mine")

    http = underneath(on_event=on_event)
    with pytest.raises(Exception) as caught:
        list(ask(protocol, serve("Hi").url, http, stream=streaming, retries=2))
    assert (type(causes(caught.value)[-1]), len(starts)) == (kind, 1)


def same_as_alone(provider, protocol, **options):
    ours, theirs = (ask(protocol, provider.url, http, **options) for http in (underneath(), None))
    return dumped(ours) == dumped(theirs) and len(provider.requests) == 2


def repeated(serve, protocol, streaming, script):
    """A provider that gives the same bytes each time, ids and all."""
    with httpx2.Client(verify=False, event_hooks={"response": [httpx2.Response.read]}) as http:
        responses = []
        http.event_hooks["response"].append(responses.append)
        list(ask(protocol, serve(script).url, http, stream=streaming))
    kind = responses[0].headers["content-type"]
    return serve(Status(200, responses[0].content, {"Content-Type": kind}))


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "bedrock"])
@both_modes
@pytest.mark.parametrize(
    "script",
    [[Call("f", '{"cut'), Finish("length")], ["One", Call("f", {"a": 1})]],
    ids=["cut call", "healthy"],
)
def test_what_ended_as_meant_passes_unchanged(serve, protocol, streaming, script):
    assert same_as_alone(repeated(serve, protocol, streaming, script), protocol, stream=streaming)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_bad_arguments_that_come_as_text_are_left_to_the_sdks_user(serve, protocol):
    assert same_as_alone(repeated(serve, protocol, True, Call("f", "{no")), protocol, stream=True)


@pytest.mark.parametrize(
    ("reason", "content", "passes"),
    [
        ("end_turn", [{"type": "tool_result", "tool_use_id": "t"}], True),
        ("server_timeout", "Hi", True),
        ("end_turn", "Hi", False),
    ],
)
def test_claudes_silence_passes_if_it_is_explained(serve, reason, content, passes):
    provider = serve(Status(200, {"type": "message", "content": [], "stop_reason": reason}))
    messages = [{"role": "user", "content": content}]
    ours = run(provider, "anthropic", underneath(), stream=False, messages=messages)
    assert (ours.error is None, ours.requests) == (passes, 1 if passes else 3)


def test_parse_of_a_cut_call_raises_the_sdks_error(serve):
    class River(pydantic.BaseModel):
        name: str

    provider = serve([Call("River", '{"na'), Finish("length")])
    sdk = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=underneath())
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(
            model="m", messages=MESSAGES, tools=[openai.pydantic_function_tool(River)]
        )
    assert len(provider.requests) == 1


@both_modes
def test_googles_sdk_is_given_no_byte_order_mark(serve, streaming):
    answer = {"candidates": [{"content": {"parts": [{"text": "One"}]}, "finishReason": "STOP"}]}
    body = sse(answer) if streaming else json.dumps(answer).encode()
    provider = serve([BOM_UTF8[:1], BOM_UTF8[1:] + body, llmretry.testing.End()])
    assert [each.text for each in ask("gemini", provider.url, underneath(), stream=streaming)] == [
        "One"
    ]


@every_protocol
def test_a_spent_quota_is_not_asked_again(serve, protocol):
    provider = serve(Status(429, {"error": {"code": "insufficient_quota", "message": "Spent."}}))
    assert run(provider, protocol, underneath(), stream=False, retries=2).requests == 1


@pytest.mark.parametrize(
    ("fault", "kind"), [(Hang(), openai.APITimeoutError), (Reset(), openai.APIConnectionError)]
)
def test_langchains_fallbacks_work_unchanged(serve, monkeypatch, fault, kind):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    langchain = pytest.importorskip("langchain_openai")
    broken, given = serve(fault), {"model": "m", "api_key": KEY, "http_client": underneath()}
    first = langchain.ChatOpenAI(base_url=broken.url, timeout=TIMEOUT, max_retries=0, **given)
    second = langchain.ChatOpenAI(base_url=serve("Second").url, **given)
    chain = first.with_fallbacks([second], exceptions_to_handle=(kind,))
    assert (chain.invoke("Hi").content, len(broken.requests)) == ("Second", 1)


def test_instructors_own_handling_works_unchanged(serve):
    instructor = pytest.importorskip("instructor")

    class River(pydantic.BaseModel):
        name: str

    def outcome(http, *scripts):
        provider = serve(*scripts)
        sdk = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=http, max_retries=0)
        create = instructor.from_openai(sdk).chat.completions.create
        try:
            got = create(model="m", messages=[*MESSAGES], response_model=River, max_retries=2)
        except Exception as error:
            got = type(error)
        return got, len(provider.requests)

    whole = Call("River", {"name": "Nile"})
    for first in Call("River", "{no"), [Call("River", '{"na'), Finish("length")], Reset():
        assert outcome(underneath(), first, whole) == outcome(None, first, whole)
