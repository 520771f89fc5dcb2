"""Spans, as the OpenTelemetry SDK records them."""

import pytest

from llmretry.testing import Finish, Stall, Status

from ..support import failure_of, sse

sdk = pytest.importorskip("opentelemetry.sdk.trace")
trace = pytest.importorskip("opentelemetry.trace")
export = pytest.importorskip("opentelemetry.sdk.trace.export")
memory = pytest.importorskip("opentelemetry.sdk.trace.export.in_memory_span_exporter")


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = sdk.TracerProvider(), memory.InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter works only once
    return exporter.get_finished_spans


def test_a_call_is_one_span_with_its_attempts_and_no_content(serve, spans):
    provider = serve(Status(503, "private words"), ["private answer", Finish("stop", 3, 4)])
    with trace.get_tracer("test").start_as_current_span("view") as view:
        provider.client("anthropic", api_key="private-key").complete("private prompt", max_tokens=9)
    span, _ = spans()
    assert (span.name, span.kind, span.parent) == (
        "chat scripted",
        trace.SpanKind.CLIENT,
        view.context,
    )
    assert (
        span.attributes.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.request.model": "scripted",
            "gen_ai.request.max_tokens": 9,
            "gen_ai.usage.input_tokens": 3,
            "gen_ai.usage.output_tokens": 4,
            "http.request.resend_count": 1,
            "server.address": "127.0.0.1",
        }.items()
    )
    assert [event.attributes["llmretry.outcome"] for event in span.events] == [
        "provider error",
        "ok",
    ]
    assert "private" not in span.to_json()
    parent = f"00-{span.context.trace_id:032x}-{span.context.span_id:016x}"
    assert [request.headers["traceparent"][:52] for request in provider.requests] == [parent] * 2


def test_an_error_marks_the_span_without_the_providers_words(serve, spans):
    failure_of(serve(Status(400, "private words")).client().complete, "Hi")
    [span] = spans()
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "BadRequest")
    assert span.attributes["gen_ai.response.finish_reasons"] == ("error",)
    assert "private" not in span.to_json()


def test_a_dropped_stream_ends_its_span(serve, spans):
    next(serve(["Hi", Stall()]).client().stream("Hi").text())
    assert [span.attributes["llmretry.outcome"] for span in spans()] == ["cancelled"]


def test_the_calls_of_a_map_are_children_of_the_callers_span(serve, spans):
    with trace.get_tracer("test").start_as_current_span("job") as job:
        list(serve("Hi").client().map(["a", "b"]))
    assert [span.parent for span in spans()] == [job.context, job.context, None]


def test_nothing_is_sent_until_a_provider_is_set(serve):
    provider = serve("Hi")
    provider.client().complete("Hi")
    assert "traceparent" not in provider.requests[0].headers


@pytest.mark.parametrize("streaming", [True, False])
def test_a_span_has_the_completions_id_and_what_was_sent(serve, spans, streaming):
    choice = {"delta" if streaming else "message": {"content": "Hi"}, "finish_reason": "stop"}
    body = {"id": "chatcmpl-1", "choices": [choice]}
    provider = serve(Status(200, sse(body) if streaming else body, {"x-request-id": "req-1"}))
    provider.client(streaming=streaming, model="gpt-5").complete("Hi", reasoning=False)
    attributes = spans()[0].attributes
    assert attributes["gen_ai.response.id"] == "chatcmpl-1"
    assert attributes["gen_ai.request.reasoning.level"] == "minimal"
    for name in "gen_ai.request.stream", "gen_ai.response.time_to_first_chunk":
        assert (name in attributes) == streaming
