"""An answer in each protocol, with the fields that the providers send.

The scripted provider's frames are minimal, and a parser's cost follows the size of a frame.
"""

import json
from typing import NamedTuple

MODEL = "bench-model-2026-01-01"
TOOL = "save_rivers"
_ID = "0a1b2c3d4e5f6a7b8c9d0e1f"
_CREATED = 1_767_225_600
_PROMPT_TOKENS = 12


class Frames(NamedTuple):
    opening: list
    tokens: list
    closing: list
    #: The same answer as plain JSON.
    document: dict


def encode(frame):
    return json.dumps(frame, separators=(",", ":"), ensure_ascii=False).encode()


def event(protocol, frame):
    name = b"event: %b\n" % frame["type"].encode() if "type" in frame else b""
    data = frame.encode() if isinstance(frame, str) else encode(frame)
    return name + b"data: " + data + (b"\r\n\r\n" if protocol == "gemini" else b"\n\n")


def chat(answer):
    is_call, count = answer.kind == "call", len(answer.tokens)
    envelope = {
        "id": f"chatcmpl-{_ID}",
        "object": "chat.completion.chunk",
        "created": _CREATED,
        "model": MODEL,
        "service_tier": "default",
        "system_fingerprint": "fp_0a1b2c3d4e",
    }
    usage = {
        "prompt_tokens": _PROMPT_TOKENS,
        "completion_tokens": count,
        "total_tokens": _PROMPT_TOKENS + count,
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
    }

    def choices(reason=None, **content):
        return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}

    def chunk(delta, reason=None):
        return envelope | choices(reason, delta=delta) | {"usage": None, "obfuscation": "x7Qp"}

    def delta(token):
        if is_call:
            return {"tool_calls": [{"index": 0, "function": {"arguments": token}}]}
        return {"content": token}

    def message(text):
        content = {"content": text}
        if is_call:
            call = {"index": 0, "id": f"call_{_ID}", "type": "function"}
            call["function"] = {"name": TOOL, "arguments": text}
            content = {"content": None, "tool_calls": [call]}
        return {"role": "assistant", **content, "refusal": None}

    reason = "tool_calls" if is_call else "stop"
    whole = choices(reason, message=message(answer.text))
    return Frames(
        [chunk(message(""))],
        [chunk(delta(token)) for token in answer.tokens],
        [chunk({}, reason), envelope | {"choices": [], "usage": usage}, "[DONE]"],
        envelope | whole | {"object": "chat.completion", "usage": usage},
    )


def responses(answer):
    count, text = len(answer.tokens), answer.text
    started = {
        "id": f"resp_{_ID * 2}",
        "object": "response",
        "created_at": _CREATED,
        "status": "in_progress",
        "background": False,
        **dict.fromkeys(("error", "incomplete_details", "instructions", "max_output_tokens")),
        "model": MODEL,
        "output": [],
        "parallel_tool_calls": True,
        "previous_response_id": None,
        "reasoning": {"effort": None, "summary": None},
        "service_tier": "default",
        "store": True,
        "temperature": 1.0,
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "tool_choice": "auto",
        "tools": [],
        "top_p": 1.0,
        "truncation": "disabled",
        "usage": None,
        "metadata": {},
    }
    usage = {
        "input_tokens": _PROMPT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": count,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": _PROMPT_TOKENS + count,
    }
    item = {"id": f"item_{_ID * 2}", "status": "in_progress"}
    place = {"item_id": item["id"], "output_index": 0}
    if answer.kind == "call":
        item |= {"type": "function_call", "call_id": f"call_{_ID}", "name": TOOL, "arguments": ""}
        filled, delta, extra = {"arguments": text}, "function_call_arguments.delta", {}
        before, after = [], [("function_call_arguments.done", place | filled)]
    else:
        item |= {"type": "message", "role": "assistant", "content": []}
        place["content_index"] = 0
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
        filled, delta, extra = {"content": [part]}, "output_text.delta", {"logprobs": []}
        before = [("content_part.added", place | {"part": part | {"text": ""}})]
        after = [
            ("output_text.done", place | extra | {"text": text}),
            ("content_part.done", place | {"part": part}),
        ]
    done = item | filled | {"status": "completed"}
    document = started | {"status": "completed", "output": [done], "usage": usage}
    sections = (
        [
            ("created", {"response": started}),
            ("in_progress", {"response": started}),
            ("output_item.added", {"output_index": 0, "item": item}),
            *before,
        ],
        [
            (delta, place | extra | {"delta": t, "obfuscation": "x7QpL2mN9aB"})
            for t in answer.tokens
        ],
        [
            *after,
            ("output_item.done", {"output_index": 0, "item": done}),
            ("completed", {"response": document}),
        ],
    )
    numbers = iter(range(sum(map(len, sections))))

    def frame(name, fields):
        return {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

    return Frames(*([frame(*pair) for pair in section] for section in sections), document)


def anthropic(answer):
    usage = {
        "input_tokens": _PROMPT_TOKENS,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": len(answer.tokens),
    }
    started = {
        "model": MODEL,
        "id": f"msg_{_ID}",
        "type": "message",
        "role": "assistant",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage | {"output_tokens": 1, "service_tier": "standard"},
    }
    if answer.kind == "call":
        block = {"type": "tool_use", "id": f"toolu_{_ID}", "name": TOOL, "input": {}}
        filled, reason = {"input": answer.value}, "tool_use"
        deltas = ({"type": "input_json_delta", "partial_json": t} for t in answer.tokens)
    else:
        block, filled, reason = {"type": "text", "text": ""}, {"text": answer.text}, "end_turn"
        deltas = ({"type": "text_delta", "text": token} for token in answer.tokens)
    stop = {"stop_reason": reason, "stop_sequence": None}
    return Frames(
        [
            {"type": "message_start", "message": started},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "ping"},
        ],
        [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas],
        [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ],
        started | stop | {"content": [block | filled], "usage": usage},
    )


def gemini(answer):
    """It has no form for a call in pieces: Gemini sends each call whole."""

    def chunk(text, count, **ending):
        content = {"parts": [{"text": text}], "role": "model"}
        return {
            "candidates": [{"content": content, **ending, "index": 0}],
            "usageMetadata": {
                "promptTokenCount": _PROMPT_TOKENS,
                "candidatesTokenCount": count,
                "totalTokenCount": _PROMPT_TOKENS + count,
                "promptTokensDetails": [{"modality": "TEXT", "tokenCount": _PROMPT_TOKENS}],
            },
            "modelVersion": MODEL,
            "responseId": _ID,
        }

    count = len(answer.tokens)
    return Frames(
        [],
        [chunk(token, number) for number, token in enumerate(answer.tokens, 1)],
        [chunk("", count, finishReason="STOP")],
        chunk(answer.text, count, finishReason="STOP"),
    )


FRAMES = {"chat": chat, "responses": responses, "anthropic": anthropic, "gemini": gemini}
