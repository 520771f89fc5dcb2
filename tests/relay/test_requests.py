"""The SDKs' other ways to make a request: helpers, clouds, redirects, proxies and uploads."""

import copy
import gzip
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pydantic
import pytest

from llmretry.testing import Finish, Pause, Status

from ..limits import pacers_that_hear
from ..support import raw_server, read_request
from .sdks import KEY, MESSAGES, anthropic, ask, genai, openai, underneath

ANSWER = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
CHAT = {"model": "m", "messages": MESSAGES}
CLAUDE = {**CHAT, "max_tokens": 9}


@contextmanager
def answering(*answers):
    """A server for any request. An answer is a status, headers and JSON, and the last repeats."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            port = self.connection.getpeername()[1]
            seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, port=port))
            status, headers, document = answers[min(len(seen), len(answers)) - 1]
            data = gzip.compress(json.dumps(document).encode())
            self.send_response_only(status)
            usual = {"content-type": "application/json", "content-encoding": "gzip"}
            for name, value in {**usual, "content-length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = answer

    with raw_server(lambda sock: Handler(sock, None, None)) as port:
        yield f"http://127.0.0.1:{port}", seen


def sign(request):
    request.headers["X-Signed"] = "secret"
    return request


class River(pydantic.BaseModel):
    name: str


def ways(url, http):
    """Each gives an object that shows the answer's text."""
    from google.oauth2.credentials import Credentials

    given = {"api_key": KEY, "http_client": http}
    gpt, claude = openai.OpenAI(base_url=url, **given), anthropic.Anthropic(base_url=url, **given)
    azure = openai.AzureOpenAI(azure_endpoint=url, api_version="2025-01-01", **given)
    on_vertex = anthropic.AnthropicVertex(
        base_url=url, region="global", project_id="p", access_token=KEY, http_client=http
    )
    options = {"base_url": url, "httpx_client": http}
    gemini = genai.Client(api_key=KEY, vertexai=False, http_options=options)
    vertex = genai.Client(
        vertexai=True,
        project="p",
        location="global",
        credentials=Credentials(KEY),
        http_options=options,
    )

    def within(manager, method):
        with manager as entered:
            return getattr(entered, method)()

    chat, asked = gpt.chat.completions, {"model": "m", "input": "Hi"}
    return {
        "raw": lambda: chat.with_raw_response.create(**CHAT).parse(),
        "streaming response": lambda: within(chat.with_streaming_response.create(**CHAT), "json"),
        "chat stream": lambda: within(chat.stream(**CHAT), "get_final_completion"),
        "chat parse": lambda: chat.parse(**CHAT, response_format=River),
        "responses stream": lambda: within(gpt.responses.stream(**asked), "get_final_response"),
        "responses parse": lambda: gpt.responses.parse(**asked, text_format=River),
        "azure": lambda: azure.chat.completions.create(**CHAT),
        "azure responses": lambda: azure.responses.create(**asked),
        "claude stream": lambda: within(claude.messages.stream(**CLAUDE), "get_final_text"),
        "claude parse": lambda: claude.messages.parse(**CLAUDE, output_format=River),
        "claude beta": lambda: within(claude.beta.messages.stream(**CLAUDE), "get_final_text"),
        "claude on vertex": lambda: on_vertex.messages.create(**CLAUDE),
        "claude streamed on vertex": lambda: list(on_vertex.messages.create(**CLAUDE, stream=True)),
        "gemini chat": lambda: gemini.chats.create(model="m").send_message("Hi"),
        "gemini chat stream": lambda: list(
            gemini.chats.create(model="m").send_message_stream("Hi")
        ),
        "vertex": lambda: list(vertex.models.generate_content_stream(model="m", contents="Hi")),
    }


def test_every_way_to_generate_is_retried(serve):
    provider = serve(lambda _: Finish() if len(provider.requests) % 2 else '{"name": "Nile"}')
    for number, (name, call) in enumerate(ways(provider.url, underneath()).items(), 1):
        assert (name, "Nile" in str(call()), len(provider.requests)) == (name, True, 2 * number)


def test_embeddings_on_vertex_are_retried():
    vectors = {"predictions": [{"embeddings": {"values": [0.5]}}]}
    with answering((503, {}, {}), (200, {}, vectors)) as (url, _):
        options = {"base_url": url, "httpx_client": underneath()}
        with genai.Client(vertexai=True, api_key=KEY, http_options=options) as client:
            found = client.models.embed_content(model="text-embedding-005", contents="Hi")
    assert found.embeddings[0].values == [0.5]


def test_counts_batches_and_uploads_are_sent_once():
    events, given = [], {"api_key": KEY, "max_retries": 0}
    with answering((500, {}, {})) as (url, seen), underneath(on_event=events.append) as http:
        gpt = openai.OpenAI(base_url=url, http_client=http, **given)
        claude = anthropic.Anthropic(base_url=url, http_client=http, **given)
        calls = [
            lambda: claude.messages.count_tokens(**CHAT),
            lambda: claude.messages.batches.create(requests=[{"custom_id": "a", "params": CLAUDE}]),
            lambda: gpt.responses.input_tokens.count(model="m", input="Hi"),
            lambda: gpt.responses.cancel("r"),
            lambda: gpt.chat.completions.list(),
            lambda: gpt.files.create(file=("a.jsonl", b"\xff" * 1_000_000), purpose="batch"),
        ]
        for call in calls:
            with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
                call()
    assert (len(seen), events) == (len(calls), [])
    assert b"\xff" * 1_000_000 in seen[-1].body


def test_any_error_status_reaches_the_sdk_as_it_came(serve):
    report = {"code": "tool_use_failed", "message": "Failed to call a function."}
    provider = serve(Status(400, {"error": report}))
    with pytest.raises(openai.BadRequestError) as caught:
        list(ask("chat", provider.url, underneath(max_retries=1), stream=False))
    assert caught.value.body == report


@pytest.mark.parametrize("status", [307, 308])
def test_a_generation_follows_a_redirect_within_its_origin(status):
    moved = status, {"location": "/v2/chat/completions"}, {}
    with answering(moved, (503, {}, {}), (200, {}, ANSWER)) as (url, seen):
        [answer] = ask("chat", url, underneath(), stream=False)
    assert (answer.choices[0].message.content, seen[2].body) == ("Hi", seen[0].body)


def test_a_generation_takes_no_key_to_another_origin():
    with (
        answering((200, {}, ANSWER)) as (elsewhere, seen),
        answering((307, {"location": f"{elsewhere}/v1/messages"}, {})) as (url, _),
        pytest.raises(anthropic.APIStatusError, match="redirects"),
    ):
        list(ask("anthropic", url, underneath(), stream=False))
    assert seen == []


def test_auth_does_not_follow_a_download_to_another_origin():
    with (
        answering((200, {}, "content")) as (elsewhere, there),
        answering((302, {"location": f"{elsewhere}/f"}, {})) as (url, here),
        openai.OpenAI(base_url=url, api_key=KEY, http_client=underneath(auth=sign)) as client,
    ):
        assert client.files.content("f").json() == "content"
    assert [each.headers["x-signed"] for each in (*here, *there)] == ["secret", None]


def test_every_request_goes_through_the_proxy(monkeypatch):
    with answering((200, {}, ANSWER)) as (proxy, seen), answering((500, {}, {})) as (url, _):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        with openai.OpenAI(base_url=url, api_key=KEY, http_client=underneath()) as client:
            client.chat.completions.create(**CHAT)
            client.models.retrieve("m")
    assert [each.path for each in seen] == [f"{url}/chat/completions", f"{url}/models/m"]


def test_credentials_in_the_url_and_any_header_go_as_without_us():
    with answering((200, {}, ANSWER)) as (url, seen):
        for http in underneath(), openai.DefaultHttpxClient():
            with http:
                headers = [(b"x-title", "日本".encode()), (b"x-tag", b"a")]
                address = url.replace("//", "//me:pw@") + "/chat/completions"
                assert http.post(address, json={"model": " "}, headers=headers).json() == ANSWER
    for name in "authorization", "x-title", "host":
        assert seen[0].headers[name] == seen[1].headers[name]


def test_a_key_with_a_line_break_is_refused_and_not_shown(serve):
    provider = serve("Hi")
    with underneath() as http:
        headers = {"x-api-key": "sk-secret-secret\n"}
        response = http.post(f"{provider.url}/v1/messages", json={}, headers=headers)
    assert (response.status_code, provider.requests) == (400, [])
    assert "x-api-key" in response.text
    assert "sk-secret" not in response.text


def test_a_changing_cookie_does_not_hide_the_rate_limit(serve, monkeypatch):
    pacers = pacers_that_hear(monkeypatch)
    provider = serve(Status(429, headers={"Set-Cookie": "route=1"}, retry_after=100))
    client = openai.OpenAI(
        base_url=provider.url, api_key=KEY, http_client=underneath(total_timeout=50)
    )
    for _ in range(2):
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**CHAT)
    assert pacers[0] is pacers[1]


def test_threads_that_share_a_client_get_their_own_answers(serve, eager_switching):
    provider = serve(lambda request: list(request.prompt))
    http = underneath()
    client = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=http)

    def echo(text):
        messages = [{"role": "user", "content": text}]
        stream = client.chat.completions.create(model="m", messages=messages, stream=True)
        return "".join(each.choices[0].delta.content or "" for each in stream if each.choices)

    texts = [f"<{number}>" for number in range(40)]
    with client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, texts)) == texts


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_shares_no_connection():
    with answering((200, {}, ANSWER)) as (url, seen), underneath() as http:

        def call():
            return http.post(f"{url}/chat/completions", json={}), http.get(f"{url}/models")

        call()
        if not (child := os.fork()):
            try:
                call()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert len({each.port for each in seen}) == 4


def test_each_cookie_goes_back_with_its_own_key_and_no_other():
    cookies = b"Set-Cookie: a=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT\r\nSet-Cookie: b=2\r\n"
    heads = []

    def handle(sock):
        heads.append(read_request(sock).lower())
        given = cookies if len(heads) == 1 else b""
        sock.sendall(b"HTTP/1.0 200 OK\r\n%b\r\n%b" % (given, json.dumps(ANSWER).encode()))
        sock.shutdown(1)

    with raw_server(handle) as port, underneath() as http:
        given = {"base_url": f"http://127.0.0.1:{port}", "http_client": http}
        for key in "ann", "bob", "ann":
            openai.OpenAI(api_key=key, **given).chat.completions.create(**CHAT)
            http.get(f"{given['base_url']}/chat/1", headers={"authorization": f"Bearer {key}"})
    assert [b"cookie" in head for head in heads] == [False, True, False, False, True, True]
    assert b"cookie: a=1; b=2" in heads[-2]


def test_it_can_be_copied_and_outlives_an_sdk_that_closes_it():
    with answering((200, {}, ANSWER)) as (url, seen), underneath() as http:
        http.cookies.set("given", "1")
        for each in http, copy.deepcopy(http), http:
            with openai.OpenAI(base_url=url, api_key=KEY, http_client=each) as client:
                client.chat.completions.create(**CHAT)
                client.models.retrieve("m")
    assert [each.headers["cookie"] for each in seen] == ["given=1"] * 6


def test_closing_cuts_no_call_of_another_sdk_object(serve):
    closed = threading.Event()
    provider, http = serve(["One", Pause(closed), "Two"]), underneath()
    paths = "chat/completions", "other"  # one that is relayed, and one that is not
    requests = [
        http.build_request("POST", f"{provider.url}/{p}", json={"stream": 1}) for p in paths
    ]
    responses = [http.send(request, stream=True) for request in requests]
    http.close()
    closed.set()
    assert [b"Two" in response.read() for response in responses] == [True, True]
