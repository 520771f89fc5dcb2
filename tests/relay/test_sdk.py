"""The official SDKs, with llmretry underneath."""

import json
import threading

import pytest

import llmretry
from llmretry.testing import (
    Call,
    Cut,
    End,
    Error,
    Finish,
    Pause,
    Reasoning,
    Reset,
    Stall,
    Status,
    Thinking,
)

from ..corpus import cases
from ..limits import pacers_that_hear
from ..support import (
    PATIENCE,
    both_modes,
    chunk,
    every_protocol,
    raw_server,
    read_request,
    sse,
)
from .sdks import BREAKS, KEY, MESSAGES, ask, dumped, genai, openai, underneath


def is_healthy(name, case):
    """Whether a recording is an answer, or says why it is none. Bedrock's are not relayed."""
    expect = case["expect"]
    if (
        case["status"] not in (200, None)
        or expect.get("error")
        or "amazon" in str(case["content_type"])
    ):
        return False
    is_unexplained = expect.get("empty") and expect["finish"] == "stop" and "refusal" not in expect
    return not is_unexplained


AFTER_A_TOOL = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]}]
# What the request had, where that explains the recording.
REQUESTS = {
    "queued-in-background": {"background": True},
    "silent-after-a-tool": {"messages": AFTER_A_TOOL},
}
HEALTHY = [
    pytest.param(case, body, REQUESTS.get(name, {}), id=name)
    for name, case, body in cases() + cases("more/*")
    if is_healthy(name, case)
]


@pytest.mark.parametrize(("case", "body", "fields"), HEALTHY)
def test_a_healthy_recording_gives_the_same_objects(serve, case, body, fields):
    kind = "text/event-stream" if case["stream"] else "application/json"
    provider = serve(Status(200, body, {"Content-Type": kind}))

    def objects(http):
        try:
            return dumped(
                ask(case["protocol"], provider.url, http, stream=case["stream"], **fields)
            )
        except genai.errors.UnknownApiResponseError as error:
            assert body.startswith(b"[")  # a form of stream that Google's SDK never asks for
            return str(error)

    assert objects(underneath()) == objects(None)
    assert len(provider.requests) == 2


@every_protocol
@both_modes
def test_faults_before_the_answer_are_retried_unseen(serve, protocol, streaming):
    provider = serve(Status(500), Reset(), Finish(), Error(), Stall(0.01), ["One", "two"])
    http = underneath(max_retries=5)
    objects = dumped(ask(protocol, provider.url, http, stream=streaming, timeout=0.5))
    assert len(provider.requests) == 6
    assert "One" in str(objects)
    assert len(objects) == len(list(ask(protocol, provider.url, None, stream=streaming)))


@pytest.mark.parametrize("protocol", ["responses", "anthropic"])
def test_a_stall_in_hidden_thinking_is_retried_unseen(serve, protocol):
    provider = serve([Thinking(), Stall()], "Hi")
    objects = dumped(ask(protocol, provider.url, underneath(idle_timeout=0.3), stream=True))
    assert (len(provider.requests), str(objects).count("'thinking'")) == (2, 0)


@every_protocol
@pytest.mark.parametrize(
    "fault", [Cut(), End(), Stall(0.01), Error(), b"data: [DONE]\n\n"], ids=repr
)
def test_a_later_fault_raises_in_the_sdks_iteration(serve, protocol, fault):
    seen = threading.Event()
    half = Call("f", '{"cut') if isinstance(fault, bytes) and protocol != "gemini" else "One"
    if isinstance(fault, bytes) and protocol == "gemini":
        fault = End()
    provider = serve(["One", half, Pause(seen), fault])
    with pytest.raises(BREAKS):
        for each in ask(protocol, provider.url, underneath(idle_timeout=0.5), stream=True):
            if "One" in str(each):  # so it came without waiting for more
                seen.set()
    assert (seen.is_set(), len(provider.requests)) == (True, 1)


def test_the_sdks_own_errors_have_the_servers_status_headers_and_body(serve):
    provider = serve(Status(429, {"error": {"code": "slow", "message": "Wait"}}, {"X-Why": "busy"}))
    with pytest.raises(openai.RateLimitError) as caught:
        list(ask("chat", provider.url, underneath(max_retries=0), stream=False))
    assert caught.value.body == {"code": "slow", "message": "Wait"}
    assert caught.value.response.headers["x-why"] == "busy"


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_strict_stream_passes_byte_for_byte(serve, size, end):
    body = (b": hi\n\n" + sse(chunk("é"), chunk("b", "stop"), "[DONE]")).replace(b"\n", end)
    provider = serve([body[at : at + size] for at in range(0, len(body), size)])
    with underneath() as http:
        got = http.post(f"{provider.url}/chat/completions", json={"stream": True}).content
    assert got.rstrip() == body.rstrip()


def choice(index, text=None, finish=None):
    return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish}]}


@pytest.mark.parametrize("is_whole", [True, False])
def test_several_choices_are_whole_only_when_each_is(serve, is_whole):
    frames = [choice(0, "a", "stop"), choice(1, "b"), *[choice(1, finish="stop")] * is_whole]
    answers = ask("chat", serve(sse(*frames)).url, underneath(), stream=True, n=2)
    if is_whole:
        assert len(list(answers)) == 3
    else:
        with pytest.raises(openai.APIConnectionError):
            list(answers)


@pytest.mark.parametrize(
    ("protocol", "frames"),
    [
        ("chat", [chunk(audio={"id": "a", "data": "AAAA"}), chunk(finish="stop")]),
        ("chat", [chunk(refusal="No", finish="stop")]),
        ("chat", [chunk("Half", "content_filter")]),
        ("chat", [chunk(finish="content_filter")]),
        (
            "gemini",
            [
                {
                    "candidates": [
                        {
                            "content": {"parts": [{"inlineData": {"data": "AAAA"}}]},
                            "finishReason": "STOP",
                        }
                    ]
                }
            ],
        ),
        (
            "gemini",
            [
                {
                    "candidates": [
                        {"content": {"parts": [{"text": "a"}]}, "finishReason": "RECITATION"}
                    ]
                }
            ],
        ),
        *(
            (
                "responses",
                [
                    {
                        "type": "response.completed",
                        "response": {"output": [{"type": kind, "name": "f"}]},
                    }
                ],
            )
            for kind in (
                "custom_tool_call",
                "computer_call",
                "image_generation_call",
                "web_search_call",
            )
        ),
    ],
)
def test_what_a_reply_cannot_hold_passes(serve, protocol, frames):
    provider = serve(sse(*frames))
    assert len(list(ask(protocol, provider.url, underneath(), stream=True))) == len(frames)
    assert len(provider.requests) == 1


def test_a_plain_answer_of_reasoning_alone_is_retried(serve):
    provider = serve(Reasoning("Hm"), "Hi")
    [completion] = ask("chat", provider.url, underneath(), stream=False)
    assert completion.choices[0].message.content == "Hi"


@pytest.mark.parametrize(
    ("fault", "requests"), [(Status(500), 1), (Reset(), 1), (Status(429), 3)], ids=repr
)
@pytest.mark.parametrize("field", [{"conversation": "c"}, {"background": True}], ids=str)
@pytest.mark.parametrize("ours", [{"max_retries": 2}, {}], ids=["our count", "the SDK's"])
def test_a_request_that_changes_state_is_resent_only_if_it_was_refused(
    serve, fault, requests, field, ours
):
    provider = serve(fault)
    with pytest.raises(openai.APIError):
        list(ask("responses", provider.url, underneath(**ours), stream=False, **field))
    assert len(provider.requests) == requests


def test_a_background_job_that_is_only_queued_passes(serve):
    provider = serve(
        Status(200, {"id": "r", "object": "response", "status": "queued", "output": []})
    )
    [job] = ask("responses", provider.url, underneath(), stream=False, background=True)
    assert job.status == "queued"


def test_embeddings_get_the_deadline_and_retries(serve):
    vectors = {"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 3}}
    provider, events = serve(Stall(0.01), Status(429), b'{"data": [', Status(200, vectors)), []
    http = underneath(on_event=events.append, max_retries=3)
    client = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=http, timeout=0.5)
    assert client.embeddings.create(model="m", input="Hi").data[0].embedding == [0.5]
    assert (len(events[-1].attempts), events[-1].usage.input_tokens) == (4, 3)


def test_any_other_request_is_sent_once_under_the_sdks_rules():
    heads, events = [], []

    def handle(sock):
        heads.append(read_request(sock))
        status, body = (b"500 No", b"{}") if len(heads) == 1 else (b"200 OK", b'{"data": []}')
        sock.sendall(
            b"HTTP/1.0 %b\r\nRetry-After-Ms: 1\r\nContent-Type: application/json\r\n\r\n%b"
            % (status, body)
        )
        sock.shutdown(1)

    def sign(request):
        request.headers["X-Signed"] = request.method
        return request

    with raw_server(handle) as port, underneath(on_event=events.append, auth=sign) as http:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}", api_key=KEY, http_client=http)
        assert client.models.list().data == []
    assert (len(heads), events) == (2, [])
    assert b"x-signed: GET" in heads[1]
    assert b"x-stainless-retry-count: 1" in heads[1]


def test_calls_share_a_connection_and_a_rate_limit_and_end_with_one_event(
    serve, authority, monkeypatch
):
    pacers = pacers_that_hear(monkeypatch)
    provider, events = serve("Hi", "Hi", Status(429, retry_after=100), tls=authority[1]), []
    http = underneath(on_event=events.append, total_timeout=50, verify=authority[0])
    client = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=http)
    for _ in range(2):
        list(client.chat.completions.create(model="m", messages=MESSAGES, stream=True))
    for _ in range(2):
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(model="m", messages=MESSAGES)
    assert [request.connection for request in provider.requests] == [0, 0, 0, 0]
    assert pacers[0] is pacers[1]
    outcomes = [event.outcome for event in events if event.type == "call_ended"]
    assert outcomes == ["ok", "ok", "rate limited", "rate limited"]


def test_closing_the_sdks_stream_hangs_up(serve):
    provider = serve(["Hi", Stall()])
    client = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=underneath())
    client.chat.completions.create(model="m", messages=MESSAGES, stream=True).close()
    assert provider.requests[0].hung_up.wait(PATIENCE)


def test_the_request_goes_as_the_sdk_wrote_it_and_progress_shows_retries(serve, capsys):
    provider = serve(Status(503), "Hi")
    for http in underneath(progress=True, max_retries=5), None:
        list(ask("chat", provider.url, http, stream=True, logprobs=True))
    _, ours, theirs = provider.requests
    assert json.dumps(ours.json) == json.dumps(theirs.json)
    assert ours.headers | {"accept-encoding": ""} == theirs.headers | {"accept-encoding": ""}
    assert "retry 1/5" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"start_timout": 1},
        {"start_timeout": 0},
        {"on_event": 1},
        {"fallbacks": "m"},
        {"fallbacks": [""]},
        {"replicas": ["azure:m"]},
        {"priority": "high"},
        {"tokens_per_minute": 0},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(llmretry.ConfigError):
        underneath(**options)
