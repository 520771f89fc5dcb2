"""Which of our choices a 400 refuses, and whether that holds for other requests too.

1. A choice is blamed only if the server's words fit its row in `_REFUSALS`.
2. If they also name something else in the request, the two clash. A clash is raised if the next
   form would give the caller less. Otherwise the next form is sent, for this call alone.
3. A refusal is remembered only if its words say that the form is never taken.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

_UNKNOWN = (
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|extra|unavailable|deprecated|forbidden"
    r"|n[o']t (support|permit|allow|accept|recogni|a valid (param|field|arg))"
    r"|instead|(use|requires?) \W?max_|rejected|only (for|with)|no longer|additional ?propert"
    r"|invalid (parameter|field|argument)"
)
_NEVER_TAKEN = (
    rf"{_UNKNOWN}|(should|must) be \W|one of|not a choice|(only|not) enabled|only works"
    r"|invalid value|is invalid|mandatory"
)
_OUT_OF_RANGE = (
    r"too (large|big|high|small)|at (most|least)|(less|greater) than|exceed|range|[<>]=? ?\d"
)
# The model wrote something that the server could not parse, which says nothing of the request.
_BAD_ANSWER = r"failed_generation|validate_failed|tool_use_failed"
_SCHEMA_MODE = (
    r"(response.?(format|(json.?)?schema|mime.?type)|json.(schema|object|mode)"
    r"|(text|output_config|output).format|structured.outputs?|output_config(?=\W+extra))"
)
# The mode itself is called unknown, as in "json_schema is not supported". In "unsupported JSON
# schema fields" it is something in one schema.
_MODE_IS_UNKNOWN = (
    rf"{_SCHEMA_MODE}(\W+(type|is|are|input))*\W+(not (supported|allowed|permitted|enabled)"
    r"|(un|not )available|unsupported(\W*$| (for|by|on) )|extra|unknown variant|(should|must) be)"
    rf"|({_UNKNOWN})\w*(\W+(name|parameter|field|variant|request|argument|supplied))*\W+"
    rf"(?!(?<=unsupported )json schema){_SCHEMA_MODE}( ?['\"`]|\.?$|\. )"
)
_IN_A_SCHEMA = (
    r"\b(pattern|regex|enum|(any|one|all)Of|(min|max)(imum|Length|Items)|properties|keywords?"
    r"|nest(ed|ing)|depth|complex)\b"
)


class _Refusal(NamedTuple):
    """How servers word the refusal of one choice."""

    #: They say all of these, and not `unless`.
    words: tuple[str, ...]
    unless: str | None = None
    #: What they say if the form is never taken. None for a choice that is made only for the one
    #: schema or history that was refused, which needs no proof and cannot clash.
    proof: str | None = _NEVER_TAKEN
    #: The features of a request that this choice is about. To name them is no clash.
    features: tuple[str, ...] = ()
    #: Whether the next form gives the caller less.
    is_a_loss: bool = False


# If several rows fit, the earlier is blamed.
_REFUSALS = {
    "thinking_after_unsigned_call": _Refusal(
        (r"expected \W?thinking|start with a thinking",), proof=None
    ),
    "signatures": _Refusal(
        (r"signature|different conversation|encrypted.content|redacted_thinking|\brs_\w+",),
        unless=r"content is not supported|missing a thought|request signature",
        proof=None,
    ),
    "stream_options": _Refusal((r"stream_options|include_usage",), features=("stream",)),
    "cap_field": _Refusal(
        (r"max_(completion_)?tokens", _UNKNOWN), unless=_OUT_OF_RANGE, features=("max_tokens",)
    ),
    "default_cap": _Refusal(
        (r"max(imum)?.(output.)?tokens", _OUT_OF_RANGE),
        # These speak of the room that one prompt leaves. Six figures are a context's size.
        unless=r"budget|context|input(?! should)|remain|\bleft\b|total|available|messages"
        r"|per minute|\b\d{3},?\d{3}\b",
        proof=r"\bmodel\b|maximum allowed|output tokens|range|or equal",
        is_a_loss=True,
    ),
    "developer_role": _Refusal((r"\broles?\b|['\"`]developer",), features=("system", "tools")),
    "late_system": _Refusal(
        (r"\brole\b.{0,60}\bsystem\b|\bsystem\W+role|messages\W+\d+\W+role",), features=("system",)
    ),
    "reasoning_fields": _Refusal(
        (r"reasoning_(content|details)|thinking_blocks|messages.{0,80}\breasoning\b", _UNKNOWN),
        features=("reasoning",),
    ),
    "include": _Refusal(
        (r"encrypted.content|['\"`]include['\"`]|\binclude(:|$)",), features=("reasoning",)
    ),
    "call_ids": _Refusal((r"unknown name \W*id\b",), features=("tools",)),
    "built_in_tools": _Refusal((r"server.?side.?tool.?invocations",), proof=None),
    "strict_tools": _Refusal(
        (r"schema for (function|tool)|tools\W+\d+.{0,20}(parameters|strict)|\bstrict\b",),
        unless=rf"response_format|text\.format|{_BAD_ANSWER}",
        proof=None,
    ),
    "item_limits": _Refusal((r"too many states|(max|min).?items",), proof=None),
    # This one schema is refused, though others may be taken.
    "schema": _Refusal(
        (
            r"invalid (json )?schema|format\.schema|schema (is|has|contains|produces)|grammar"
            rf"|recursi|circular|ref loop|\$ref|\bstrict\b|schema.{{0,200}}{_IN_A_SCHEMA}"
            rf"|{_IN_A_SCHEMA}.{{0,200}}schema",
        ),
        unless=rf"for (function|tool)|input_schema|json_schema\W+ is (not|un)|{_BAD_ANSWER}",
        proof=None,
    ),
    # Many servers take a schema, but not beside tools or in a stream. The schema then goes in the
    # prompt, and the answer is still validated.
    "schema_mode": _Refusal(
        (_SCHEMA_MODE,),
        unless=rf"for (function|tool)|input_schema|parameters.?json|{_BAD_ANSWER}",
        proof=rf"{_MODE_IS_UNKNOWN}|tool|function|stream",
        features=("output", "tools", "tool_choice", "stream"),
        is_a_loss=True,
    ),
    "thinking_display": _Refusal((r"thinking.{0,20}\bdisplay\b",), features=("reasoning",)),
    "thoughts": _Refusal((r"include.?thoughts|thinking.?config|thinking is not|support thinking",)),
    "thinking_type": _Refusal(
        (
            r"thinking.type.(enabled|adaptive)\W+is not|adaptive thinking is not|tag \Wadaptive"
            r"|thinking.type\W+input should|output_config(.effort)?\W+extra|the effort parameter"
            r"|thinking.?(level|budget)\W+is not supported|unknown name \W*thinking.?(level|budg)",
        ),
        proof=rf"{_NEVER_TAKEN}|expected tags",
        features=("reasoning",),
    ),
    "effort": _Refusal(
        (r"effort|reasoning|think|budget \d+ is invalid",),
        unless=r"signature|reasoning_content|summary|prefill|messages\W+\d",
        features=("reasoning",),
        is_a_loss=True,
    ),
}

# What servers call the features of a request. Any other feature goes by its own name.
_NAMES = {
    "system": r"system.?(messages?|prompts?|instructions?)",
    "tools": r"tools?|functions?",
    "output": rf"{_SCHEMA_MODE}|schema",
    "max_tokens": r"max.?(completion.?|output.?)?tokens",
    "reasoning": r"reasoning|thinking",
    "stream": r"stream(ing)?",
    "flex": r"flex|service.?tier",
    "image_url": r"images?|vision|multimodal",
    "file": r"files?|pdfs?|documents?|multimodal",
    "input_audio": r"audio|multimodal",
}
# Every request has a prompt, and its size differs from one to the next.
_PROMPT = r"\bprompt|input.?(tokens|length|size)|context.?(window|length|limit|size)"
# As in "is not supported when ...", but not "is not supported with this model".
_CONDITION = (
    r"(supported|allowed|available|permitted|used|compatible|combined|set|be enabled) (together )?"
    r"(with|when|while|if|unless|alongside|in comb|for (this )?(request|input|conversation))"
    r"(?![^.]{0,30}\bmodel)"
)
_FOR_NOW = r"temporar|try again later"

# Gemini's whole message for several faults, among them large limits on lists and a budget of 0.
_BARE = r"^Request contains an invalid argument\.?$"
# Validators quote the request, and so would seem to name all that is in it.
_ECHO_IN_TEXT = r"""(?s)['"](input|body)['"]: .*?(?=\{['"]type['"]: ['"]\w+['"], ['"]loc|$)"""
_LONGEST_COMPLAINT = 8192


class RefusedChoice(NamedTuple):
    choice: str
    #: Whether the refusal holds for later requests too.
    is_lasting: bool


def blamed(
    said: str, model: str, chosen: Mapping[str, object], features: Collection[str]
) -> Iterator[RefusedChoice]:
    """The choices that an error's body refuses, the likeliest first.

    `chosen` has the form that was sent for each choice, and `features` is what the request uses.
    """
    complaint = _complaint(said, model)
    for choice, refusal in _REFUSALS.items():
        if choice not in chosen or not all(_says(complaint, words) for words in refusal.words):
            continue
        if refusal.unless and _says(complaint, refusal.unless):
            continue
        if refusal.proof is None:
            yield RefusedChoice(choice, is_lasting=True)
        elif not _is_a_clash(complaint, features, refusal.features):
            is_lasting = _says(complaint, refusal.proof) and not _says(complaint, _FOR_NOW)
            yield RefusedChoice(choice, is_lasting)
        elif not refusal.is_a_loss:
            yield RefusedChoice(choice, is_lasting=False)
    if _says(complaint, _BARE):
        if "item_limits" in chosen:  # a choice only if the limits are large enough to be the cause
            yield RefusedChoice("item_limits", is_lasting=True)
        if chosen.get("effort") in ("none", "minimal"):
            yield RefusedChoice("effort", is_lasting=False)
        if "schema" in chosen:
            yield RefusedChoice("schema", is_lasting=False)


def _is_a_clash(complaint: str, features: Collection[str], own: Collection[str]) -> bool:
    """Whether the complaint is also about a part of the request that is not the choice's `own`."""
    named = {feature for feature in features if _says(complaint, _pattern_of(feature))}
    if named.difference(own) or _says(complaint, _PROMPT):
        return True
    # "response_format is not supported with tools" names both sides, and both are the choice's own.
    # If only one side is named, the other is something that we do not know of.
    return _says(complaint, _CONDITION) and len(named) < 2


def _pattern_of(feature: str) -> str:
    """Matches "stop" in "stop_sequences" and "stopSequences", and "top_p" in "topP"."""
    name = _NAMES.get(feature) or "[_ ]?".join(map(re.escape, feature.split("_")))
    return rf"(?<![a-z_])({name})(?-i:(?![a-z]))"


def _says(complaint: str, pattern: str) -> bool:
    return re.search(pattern, complaint, re.IGNORECASE | re.MULTILINE | re.DOTALL) is not None


def _complaint(said: str, model: str) -> str:
    """The server's own words, a line for each key and value, without its quotations of us."""

    def lines(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            is_request = "contents" in value or value.keys() >= {"model", "messages"}
            value = [] if is_request else [pair for pair in value.items() if pair[0] != "input"]
        if isinstance(value, list | tuple):
            for item in value:
                yield from lines(item)
        else:
            yield re.sub(_ECHO_IN_TEXT, "", str(value)[:_LONGEST_COMPLAINT])

    try:
        text = "\n".join(lines(json.loads(said)))[:_LONGEST_COMPLAINT]
    except (ValueError, RecursionError):
        text = "\n".join(lines(said))
    # A link or a model's name can hold a word that we look for, as "kimi-k2-thinking" does.
    return re.sub(rf"(?<!\w){re.escape(model)}(?!\w)", "model", re.sub(r"https?://\S+", "", text))
