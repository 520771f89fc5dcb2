"""Errors name their cause, from structured fields."""

import json
import pickle

import pytest

import llmretry
from llmretry import (
    AuthError,
    BadRequest,
    ContextOverflow,
    ProviderError,
    QuotaExceeded,
    RateLimited,
)
from llmretry._protocols.failures.reports import from_report, from_status, is_filtered
from llmretry.testing import Cut, Error, Status

from ..support import both_modes, every_protocol, failure_of, read, sse

ERRORS = [
    kind
    for kind in vars(llmretry).values()
    if isinstance(kind, type) and issubclass(kind, llmretry.LLMError)
]


def quota(quota_id, message="You exceeded your current quota"):
    return {"message": message, "details": [{"violations": [{"quotaId": quota_id}]}]}


@pytest.mark.parametrize(
    ("status", "fault", "kind"),
    [
        (429, {"type": "insufficient_quota"}, QuotaExceeded),
        (429, {"code": "project_spend_limit_exceeded"}, QuotaExceeded),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, QuotaExceeded),
        (429, {"details": {"error_code": "ramp_limit_exceeded"}}, RateLimited),
        (429, quota("RequestsPerDay"), QuotaExceeded),
        (429, quota("RequestsPerMinute", "limit: 0, model: x"), QuotaExceeded),
        (429, quota("RequestsPerMinute", "exceeded your current quota, limit: 05"), RateLimited),
        (429, {"message": "maximum context length"}, RateLimited),
        (402, {"message": "No credit"}, QuotaExceeded),
        (400, {"code": "context_length_exceeded"}, ContextOverflow),
        (400, {"message": "Prompt is too long: 9 > 8"}, ContextOverflow),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}, AuthError),
        (403, {"metadata": {"flagged_input": "x"}}, BadRequest),
        (413, {"code": "rate_limit_exceeded"}, BadRequest),
        (501, {}, ProviderError),
        (400, {"message": "Your credit balance is too low to access the API"}, QuotaExceeded),
        (429, {"type": "exceeded_current_quota_error"}, QuotaExceeded),
        (429, {"message": "Your prepayment credits are depleted."}, QuotaExceeded),
        (429, {"code": "1113"}, QuotaExceeded),
        (429, {"message": "Quota exceeded, check your plan and billing details"}, RateLimited),
        (429, {"message": "Request too large (TPM): Limit 30000, Requested 37313."}, BadRequest),
        (429, {"message": "Limit 30000, Used 29000, Requested 2000."}, RateLimited),
        (429, {"message": "per min: Limit 0, Requested 1."}, QuotaExceeded),
        (400, {"message": "the model's context length is only 9000 tokens"}, ContextOverflow),
        (500, {"message": "the request exceeds the available context size"}, ContextOverflow),
        (400, {"message": "Your request exceeded model token limit: 8192"}, ContextOverflow),
        (400, {"message": "Input length 9 exceeds the maximum allowed length"}, ContextOverflow),
        (400, {"message": "input token count is 9 but model only supports 8"}, ContextOverflow),
        (400, {"code": "1261"}, ContextOverflow),
        (429, {"message": "Limit 30,000, Requested 37,313."}, BadRequest),
        (429, {"message": "Limit 30,000, Requested 999."}, RateLimited),
        (400, {"message": "context_length must be a number"}, BadRequest),
        (422, {"detail": [{"msg": "bad", "input": "my prompt is too long"}]}, BadRequest),
    ],
)
def test_what_a_status_and_its_body_mean(serve, status, fault, kind):
    provider = serve(Status(status, json.dumps([{"error": fault}])))
    error = failure_of(provider.client(max_retries=0).complete, "Hi")
    assert (type(error), error.transient) == (kind, kind is RateLimited)


@every_protocol
@both_modes
@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, BadRequest), (401, AuthError), (429, RateLimited), (503, ProviderError)],
)
def test_an_error_inside_a_200_is_its_equivalent(serve, protocol, streaming, status, kind):
    client = serve(Error("The words", status)).client(protocol, streaming=streaming, max_retries=0)
    error = failure_of(client.complete, "Hi")
    assert (type(error), error.transient) == (kind, status > 401)
    assert "The words" in str(error)


@pytest.mark.parametrize(
    ("frame", "transient"),
    [
        ({"type": "error", "code": "invalid_prompt", "message": "No"}, False),
        ({"type": "error", "error": {"code": "vector_store_timeout"}}, True),
        ({"type": "error", "code": "image_parse_error"}, False),
        ({"error": "upstream went away"}, True),
    ],
)
def test_responses_errors_flat_or_nested(serve, frame, transient):
    client = serve(sse(frame)).client("responses", max_retries=0)
    assert failure_of(client.complete, "Hi").transient is transient


@pytest.mark.parametrize(
    ("name", "status", "kind", "transient"),
    [
        ("ThrottlingException", 429, RateLimited, True),
        ("ModelNotReadyException", 429, RateLimited, True),
        ("ServiceUnavailableException", 503, ProviderError, True),
        ("InternalServerException", 500, ProviderError, True),
        ("ModelTimeoutException", 408, ProviderError, True),
        ("ModelErrorException", 424, ProviderError, True),
        ("ModelStreamErrorException", 424, ProviderError, True),
        ("ServiceQuotaExceededException", 400, QuotaExceeded, False),
        ("ValidationException", 400, BadRequest, False),
        ("ResourceNotFoundException", 404, BadRequest, False),
        ("AccessDeniedException", 403, AuthError, False),
        ("ExpiredTokenException", 400, AuthError, False),
    ],
)
def test_bedrocks_errors_by_header_or_in_a_frame(name, status, kind, transient):
    by_header = from_status(status, {"x-amzn-errortype": f"{name}:http://x/"}, b'{"message":"No"}')
    in_a_frame = from_report({"type": name[0].lower() + name[1:], "message": "No"})
    for error in by_header, in_a_frame:
        assert (type(error), error.transient, error.code.lower()) == (kind, transient, name.lower())


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("Please try again in 1.5s.", 1.5),
        ("Please try again in 20ms. Visit", 0.02),
        ("try again in 1h2m3s", 3723),
        ("Please retry after 20 seconds.", 20),
        ("Try again in 2 minutes", 120),
        ("try again in 5 steps", None),
    ],
)
def test_a_hint_in_the_words(words, hint):
    frame = {"type": "error", "code": "rate_limit_exceeded", "message": words}
    error = read("responses", [sse(frame)])[1]
    assert (type(error), error.retry_after) == (RateLimited, hint)


def test_a_reset_time_in_the_body_is_the_hint():
    report = {"error": {"metadata": {"headers": {"X-RateLimit-Reset": "1800007200000"}}}}
    assert from_status(429, {}, json.dumps(report).encode(), 1.8e9).retry_after == 7200


@pytest.mark.parametrize(
    ("status", "fault", "filtered"),
    [
        (400, {"code": "content_filter", "type": "invalid_request_error"}, True),
        (403, {"code": 403, "type": "x", "metadata": {"flagged_input": "x"}}, True),
        (None, {"code": "invalid_prompt"}, True),
        (400, {"message": "Output blocked by content filtering policy"}, True),
        (400, {"type": "invalid_request_error"}, False),
        (404, {"message": "No endpoints match your data policy"}, False),
    ],
)
def test_a_prompt_that_a_filter_refused(status, fault, filtered):
    assert is_filtered(from_report({"error": fault}, status)) is filtered


@pytest.mark.parametrize(
    ("code", "kind"), [(1008, QuotaExceeded), (1002, RateLimited), (1, ProviderError)]
)
def test_a_failure_beside_null_choices(code, kind):
    document = {"choices": None, "base_resp": {"status_code": code, "status_msg": "The reason"}}
    error = read("chat", [json.dumps(document).encode()])[1]
    assert (type(error), "The reason" in str(error)) == (kind, True)


@pytest.mark.parametrize(("body", "named"), [(b"", True), (b'{"error": "Upstream"}', False)])
def test_a_bare_failure_names_the_proxy(body, named):
    error = from_status(502, {}, body, 0, "proxy.test:3128")
    assert (error.transient, "proxy.test:3128" in str(error)) == (True, named)


def test_a_quotation_never_ends_inside_a_key():
    key = "sk-" + "a1" * 20
    page = from_status(500, {}, f"<{'x' * 8170}> {key}".encode())
    foreign = read("chat", [f"{'. ' * 90}{key}".encode()])[1]
    assert "sk-" not in f"{page} {foreign}"


def test_an_error_carries_what_support_will_ask_for(serve):
    refusal = Status(429, {"error": {"code": "slow_down"}}, {"request-id": "r1"}, retry_after=3)
    error = failure_of(serve(refusal).client("anthropic", max_retries=0).complete, "Hi")
    assert (error.status, error.code, error.request_id, error.retry_after) == (
        429,
        "slow_down",
        "r1",
        3,
    )
    assert (error.provider, error.model, error.attempt, error.partial) == (
        "anthropic",
        "scripted",
        1,
        None,
    )


def test_a_servers_words_are_one_harmless_line(serve):
    page = "<html><h1>Bad\r\ngateway</h1>\x1b[2J\x9b</html>"
    message = str(failure_of(serve(Status(502, page)).client(max_retries=0).complete, "Hi"))
    assert message.startswith("HTTP 502: Bad gateway \\x1b[2J\\x9b.")


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_can_be_built_by_hand_and_pickled(kind):
    assert str(kind()) == kind.reason
    copy = pickle.loads(pickle.dumps(kind("Boom", model="m", transient=True)))
    assert (type(copy), str(copy), copy.transient) == (kind, "Boom (m)", True)


def test_a_real_error_survives_pickling(serve):
    error = failure_of(serve(["Hi", Cut()]).client().stream("Hi").result)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
