"""A provider's report of a failure, as one of our errors.

All four protocols share this, because gateways mix them: llama.cpp answers Anthropic requests
with OpenAI's errors. This module finds the parts of a report, and `causes` says what they mean.
"""

import math
import re
from collections.abc import Iterator, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from ..._base.errors import BadRequest, LLMError, ProtocolError, ProviderError, is_transient_status
from ..._base.reply import Json
from ..values import excerpt, parse_json
from . import causes

_REQUEST_ID_HEADERS = (
    *("x-request-id", "request-id", "x-generation-id"),
    *("mistral-correlation-id", "apim-request-id", "x-amzn-requestid"),
)
_WORDS_AT = ("message", "Message", "error", "detail", "msg", "status_msg", "error_msg", "errors")
_ERROR_KEYS = ("error", "errors", "error_msg", "error_message")
_CODES_AT = ("code", "type", "status", "error_type", "__type")
_CODES_OF_SUCCESS = (None, "", 0, "0", 200, "200")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_UNIT = r"ms|milliseconds?|s|sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|days?"
_DURATION = rf"(\d{{1,9}}(?:\.\d{{1,9}})?) ?({_UNIT})(?![a-z])"


def request_id_in(headers: Mapping[str, str]) -> str | None:
    return next((headers[name] for name in _REQUEST_ID_HEADERS if name in headers), None)


def is_filtered(error: LLMError) -> bool:
    """Whether a filter or a refusal stopped the prompt or its answer."""
    if error.partial is not None and error.partial.finish_reason == "content_filter":
        return True
    return isinstance(error, BadRequest) and causes.FILTERED.fits([error.code or ""], error.args[0])


def is_report(frame: Json) -> bool:
    """Whether a frame says that it is an error, though it has no ``error`` field."""
    if isinstance(status := frame.get("base_resp"), dict):  # MiniMax sends one with every answer
        return bool(status.get("status_code"))
    return "error" in (frame.get("object"), frame.get("type"))


def looks_like_a_report(frame: Json) -> bool:
    """Whether a frame with no content has the fields that gateways put in their errors."""
    names = [str(frame.get(key))[:100].lower() for key in ("object", "type", "status", "event")]
    if any(name.endswith(("error", "exception", "failed")) for name in names):
        return True
    said = (key.lower() for key, value in frame.items() if value)
    if any(key == "detail" or key.endswith(_ERROR_KEYS) for key in said):
        return True
    # Some servers put a code of their own for success, such as "OK", in every chunk.
    has_own_code = "choices" not in frame and frame.get("code") not in _CODES_OF_SUCCESS
    has_code = _status_in(frame) or has_own_code
    return frame.get("success") is False or bool(has_code and frame.keys() & _WORDS_AT)


def from_status(
    status: int, headers: Mapping[str, str], body: bytes, now: float = 0, proxy: str | None = None
) -> LLMError:
    """The error for a response that is not a 2xx.

    `now` is the time in seconds since 1970. `proxy` names the proxy that relayed a plain HTTP
    request, and so may have written the response itself.
    """
    if status < 400:
        target = headers.get("location", "nowhere").partition("?")[0]
        return ProtocolError(
            f"HTTP {status} redirects to {target}. Redirects are not followed, because they "
            "would carry the key along. Set base_url to the final address."
        )
    try:
        report = parse_json(body.strip().removeprefix(b"data:"))
    except ValueError:
        page = excerpt(body[:65536].decode(errors="replace"), 8192)
        report = re.sub(r"<[^<>]*>", " ", page)
    if isinstance(report, dict) and (name := headers.get("x-amzn-errortype")):
        report = {"type": name.partition(":")[0]} | report
    error = from_report(report, status, _hint_in(headers, now), now)
    if proxy and (status == 407 or (status in (403, 502, 503, 504) and isinstance(report, str))):
        words = _words(_fault_in(report)) or "no reason given"
        error.args = (
            f"HTTP {status} from the proxy {proxy}, or from the server behind it: {words}. "
            "Check the proxy, or name the server in NO_PROXY.",
        )
    should_retry = headers.get("x-should-retry", "").strip().lower()
    if should_retry in ("true", "false"):
        error.transient = should_retry == "true"
    return error


def from_report(
    report: Any, status: int | None = None, hint: float | None = None, now: float = 0
) -> LLMError:
    """The error for a decoded error body, or for an error event inside a 200."""
    if isinstance(report, list) and report:  # Gemini sometimes wraps it
        report = report[0]
    fault = _fault_in(report)
    codes, words = [*_codes(fault)], _words(fault)
    said = f"HTTP {status}" if status else "The provider reported an error"
    status = status or _status_in(fault)
    if hint is None:
        hint = _hint_in_report(fault, words, now)
    meaning = status or causes.status_of(codes, words)
    cause = causes.cause_of(meaning, codes, words, has_hint=hint is not None)

    wait = f" The server asks for a wait of {hint:g} s." if hint else ""
    message = f"{said}: {words or 'no reason given'}.{wait} {cause.advice}"
    if not issubclass(cause.kind, ProviderError):
        return cause.kind(message)
    request_id = report.get("request_id") if isinstance(report, dict) else None
    if cause is causes.FILTERED:  # the error keeps only the first code, and `is_filtered` reads it
        codes.sort(key=lambda code: not cause.fits([code], ""))
    return cause.kind(
        message,
        transient=is_transient_status(meaning) if cause is causes.SERVER else cause.transient,
        status=status,
        code=codes[0] if codes else None,
        request_id=request_id if isinstance(request_id, str) else None,
        retry_after=hint,
    )


def _fault_in(report: object) -> Json:
    """The object that holds a report's message and codes."""
    if not isinstance(report, dict):
        return {"message": report}
    for key in ("error", "base_resp", "errors", "detail"):
        for inner in _dicts(report.get(key))[:1]:
            if key == "error" or inner.keys() & {"message", "status_msg"}:
                return inner
    return report


def _dicts(value: object) -> list[Json]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is dict]


def _codes(fault: Json) -> Iterator[str]:
    """The names that a report gives its failure, the most specific first."""
    details = _dicts(fault.get("details"))[:20]
    found = [detail.get(key) for detail in details for key in ("error_code", "reason")]
    found += [fault.get(key) for key in _CODES_AT]
    if "status_msg" in fault:
        found.append(f"base_resp_{fault.get('status_code')}")
    # These two have no code. They show in the shape of the report.
    if any("flagged_input" in data for data in _dicts(fault.get("metadata"))):
        found.append("flagged_input")
    quotas = [str(v.get("quotaId")) for d in details for v in _dicts(d.get("violations"))]
    if any("PerDay" in quota or "Daily" in quota for quota in quotas):
        found.append("daily_quota")
    for code in found:
        if isinstance(code, str) and 0 < len(code) < 100 and code != "error":
            yield code


def _words(fault: Json) -> str:
    said = next((fault[key] for key in _WORDS_AT if fault.get(key)), None)
    if said is None and fault.keys() - _WORDS_AT:
        said = fault
    upstream = [data["raw"] for data in _dicts(fault.get("metadata"))[:1] if data.get("raw")]
    parts = (excerpt(part, 4096).strip() for part in (said, *upstream) if part)
    return ": ".join(parts).rstrip(". ")


def _status_in(fault: Json) -> int | None:
    for key in ("status_code", "statusCode", "code", "status"):
        value = fault.get(key)
        if isinstance(value, int | str) and re.fullmatch(r"[45][0-9][0-9]", str(value)):
            return int(value)
    return None


def _hint_in_report(fault: Json, words: str, now: float) -> float | None:
    for detail in _dicts(fault.get("details")):  # Gemini
        if (delay := _seconds(str(detail.get("retryDelay")).removesuffix("s"))) is not None:
            return delay
    for metadata in _dicts(fault.get("metadata")):  # OpenRouter, in milliseconds since 1970
        for headers in _dicts(metadata.get("headers")):
            reset = {name.lower(): value for name, value in headers.items()}.get(
                "x-ratelimit-reset"
            )
            if now and (at := _seconds(str(reset))) and at / 1000 > now:
                return at / 1000 - now
    wait = re.search(rf"(?:try again|retry) (?:in|after) ((?:{_DURATION} ?){{1,4}})", words.lower())
    if not wait:
        return None
    return sum(
        float(number) * _SECONDS_IN["ms" if unit.startswith(("ms", "mil")) else unit[0]]
        for number, unit in re.findall(_DURATION, wait[1])
    )


def _hint_in(headers: Mapping[str, str], now: float) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None:
        return seconds
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now, 0)


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
