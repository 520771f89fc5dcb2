"""What each finish reason means. All protocols share it, as gateways pass each other's on."""

import re
from enum import Enum
from functools import lru_cache


class Ending(Enum):
    STOP = "the model had no more to say"
    CALLS = "the model wants its tool calls run"
    PAUSE = "the provider wants the turn sent back, to go on with it"
    UNKNOWN = "a word that is new to us, and does not read as a failure"
    LENGTH = "the token limit was reached"
    WINDOW = "the context window is full"
    FILTER = "a filter or a refusal stopped it"
    BAD_CALL = "the model wrote a tool call that the provider rejected"
    BAD_ANSWER = "the model wrote something else that the provider rejected"
    BAD_SCHEMA = "the provider could not hold the model to the schema"
    BAD_HISTORY = "the history lacks a signature"
    CONTINUE = "the provider has more, and gives a token with which to ask for it"
    UNFINISHED = "the provider cut the answer short, and would again"
    FAILURE = "the provider failed"


#: The endings at which the model stopped of its own accord.
NORMAL = (Ending.STOP, Ending.CALLS, Ending.PAUSE, Ending.UNKNOWN)

_TROUBLE = (
    r"err(or|$)|fail|abort|cancel|timeout|timedout|timelimit|maxtime|deadline|expired|interrupt"
    r"|insufficient|overload|unavailable|exception|exceed|exhaust|incomplete|unfinished|truncat"
    r"|disconnect|terminated|killed|crash|ratelimit|throttl|quota|capacity|reject|denied|invalid"
    r"|repetition|preempt|shutdown|internal|halt|dropp|(?<!de)fault|fatal|busy|broken|forbidden"
    r"|outofmemory|limitreached|connection(closed|lost|reset)"
)
# Each pattern must match a whole reason, in lower case and without separators. The first wins.
_ROWS: dict[str, Ending | None] = {
    r"|null|none|nil|undefined|unknown|false|0|.*unspecified|inprogress|queued|pending": None,
    r"stop|eos(token)?|endturn|stop(sequence|word)|completed": Ending.STOP,
    r"(tool|function)(calls?|use)": Ending.CALLS,
    r"pauseturn|compaction|servertimeout": Ending.PAUSE,
    r"modellength|maxmodellen|errorlimit"
    r"|.*context.*(window|length|limit|exceed|overflow|full).*": Ending.WINDOW,
    r"limit|.*(length|max.*tokens?|(token|output)limit).*": Ending.LENGTH,
    r"language|spii|escalation|modelarmor|puplimiteddisabled|image.+"
    r"|.*(filter|safety|refus|sensitive|guardrail|moderat|recitation|prohibited|block|blacklist"
    r"|toxic|censor|policy|violat|flagged|jailbreak|unsafe|harmful"
    r"|nsfw|copyright|banned).*": Ending.FILTER,
    r"(malformed|unexpected|toomany|invalid)(function|tool).*": Ending.BAD_CALL,
    r"malformed.*|other|noimage": Ending.BAD_ANSWER,
    r"schemaenforcementfailed": Ending.BAD_SCHEMA,
    r"missingthoughtsignature": Ending.BAD_HISTORY,
    r"continuation": Ending.CONTINUE,
    r"maxmessages|steered|reasoningdeadlineexceeded": Ending.UNFINISHED,
    rf"partial|.*({_TROUBLE}).*": Ending.FAILURE,
}
_COMMON = {"stop": Ending.STOP, "end_turn": Ending.STOP, "completed": Ending.STOP}


def ending_of(raw: object) -> Ending | None:
    """What the finish reason `raw` means, or None if it says that the reply has not ended."""
    word = str(raw)[:100].lower()
    return _COMMON.get(word) or _looked_up(word)  # the common ones need no pattern compiled


def reads_as_failure(words: str) -> bool:
    """Whether the name of an event, or a few words in a frame, tell of a failure."""
    return bool(re.search(_TROUBLE, _letters(words[:200].lower())))


def _letters(words: str) -> str:
    return re.sub(r"[\W_]", "", words)


@lru_cache(maxsize=64)
def _looked_up(word: str) -> Ending | None:
    word = _letters(word)
    return next((_ROWS[row] for row in _ROWS if re.fullmatch(row, word)), Ending.UNKNOWN)
