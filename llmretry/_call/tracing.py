"""One OpenTelemetry span for each call, under the GenAI conventions. No content is recorded.

We never import OpenTelemetry first. A program that traces has imported it and set a provider.
"""

import sys
from functools import lru_cache
from typing import Any

from .._base.errors import Cancelled, LLMError
from .._base.events import CallEnded
from .._base.reply import AttemptRecord, Reply
from .._base.version import VERSION
from .flight import Flight
from .model import Model
from .question import ModelRequest

# The providers that the conventions call by another name than we do.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "chat": "openai",
    "foundry": "azure.ai.inference",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "responses": "openai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}


def start_span(model: Model, request: ModelRequest, call_id: str) -> "Span | None":
    trace = sys.modules.get("opentelemetry.trace")
    get_provider = getattr(trace, "get_tracer_provider", None)  # another thread may be importing it
    tracer = get_provider and _tracer(trace, get_provider())
    return Span(trace, tracer, model, request, call_id) if tracer else None


@lru_cache(maxsize=4)
def _tracer(trace: Any, provider: Any) -> Any:
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider.get_tracer("llmretry", VERSION)


class Span:
    def __init__(
        self, trace: Any, tracer: Any, model: Model, request: ModelRequest, call_id: str
    ) -> None:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        endpoint, base = model.endpoint, model.endpoint.base
        operation = "generate_content" if endpoint.protocol_name == "gemini" else "chat"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDER_NAMES.get(endpoint.name, endpoint.name),
            "gen_ai.request.model": endpoint.model,
            "gen_ai.request.stream": model.streaming or None,
            **request.span_attributes(),
            "server.address": base.hostname,
            "server.port": base.port or (443 if base.scheme == "https" else 80),
            "llmretry.call_id": call_id,
        }
        self._trace = trace
        self._span = tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {endpoint.model}",
            kind=trace.SpanKind.CLIENT,
            attributes=_without_none(attributes),
        )
        #: Only the trace context. The program's own propagators could send its baggage to a vendor.
        self.headers: dict[str, str] = {}
        context = trace.set_span_in_context(self._span)
        TraceContextTextMapPropagator().inject(self.headers, context)

    def add_attempt(self, record: AttemptRecord) -> None:
        attributes = {
            "llmretry.attempt": record.attempt,
            "llmretry.outcome": record.outcome,
            "llmretry.elapsed": record.elapsed,
            "llmretry.client": record.name,
            "llmretry.host": record.host,
            "llmretry.request_id": record.request_id,
            "gen_ai.request.model": record.model,
            "http.response.status_code": record.status,
        }
        self._span.add_event("llmretry.attempt", _without_none(attributes))

    def end(self, outcome: Reply | LLMError, ended: CallEnded, deciding: Flight | None) -> None:
        usage, streamed = ended.usage, deciding and deciding.model.streaming
        attributes: dict[str, object] = {
            "gen_ai.response.time_to_first_chunk": ended.first_payload if streamed else None,
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "http.request.resend_count": max(len(ended.attempts) - 1, 0) or None,
            "llmretry.outcome": ended.outcome,
        }
        if deciding and deciding.attempt.ended is not None:
            attributes |= deciding.request.span_attributes()  # it may have been mended
            # The body's id for the completion. A reply's own is the header's, for the request.
            attributes["gen_ai.response.id"] = deciding.attempt.reader.partial().request_id
        if isinstance(outcome, Reply):
            attributes["gen_ai.response.model"] = outcome.served_model or outcome.model
            attributes["gen_ai.response.finish_reasons"] = [outcome.finish_reason]
        elif not isinstance(outcome, Cancelled):
            attributes["gen_ai.response.finish_reasons"] = ["error"]
            attributes["error.type"] = type(outcome).__name__
            self._span.set_status(self._trace.StatusCode.ERROR, outcome.reason)
        self._span.set_attributes(_without_none(attributes))
        self._span.end()


def _without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
