"""The manual's tables. Each function takes a benchmark's results, and yields the rows."""

from collections import Counter
from itertools import groupby
from operator import itemgetter

from . import PROTOCOLS
from .contenders import CONTENDERS
from .results import duration

_NAMES = dict(zip(PROTOCOLS, ("Chat", "Responses", "Anthropic", "Gemini"), strict=True))
_MISSES = {
    "raised": "Raised where an answer was possible",
    "resent": "Resent wrongly",
    "hung": "Hung",
    "wrong": "Silently wrong",
}


def speed_table(results):
    yield "Work", "llmretry, Chat", "SDK, Chat", *_NAMES.values()
    for title, rows in _grouped(results, "title"):
        chat = rows[0]
        costs = (f"{duration(chat[side])} a {chat['unit']}" for side in ("llmretry", "sdk"))
        yield title, *costs, *(_ratio(row) for row in rows)


def earlier_table(results, version):
    yield f"CPU of {version} over this release's", *_NAMES.values()
    for title, rows in _grouped(results, "title"):
        yield title, *(f"{row['earlier']:.2f}" for row in rows)


def relayed_table(results):
    yield "Work", *_NAMES.values()
    for title, rows in _grouped(results, "title"):
        yield title, *(f"{row['ratio'] - 1:+.0%}" for row in rows)


def wide_table(results):
    yield "Work", "Size", "CPU, Chat", "Growth", "Peak MB, Chat (SDK)", *_NAMES.values()
    for title, job in _grouped(results["jobs"], "title"):
        for size, rows in _grouped(sorted(job, key=itemgetter("size")), "size"):
            ours, sdk = rows[0]["llmretry"], rows[0]["sdk"]
            ratios = {row["protocol"]: _ratio(row) for row in rows}
            yield (
                *(title, f"{size:,} {rows[0]['unit']}", duration(ours["cpu"])),
                f"x{ours['growth']:.1f}" if ours["growth"] else "",
                f"{ours['peak_mb']:.0f} ({sdk['peak_mb']:.0f})",
                *(ratios.get(protocol, "n/a") for protocol in PROTOCOLS),
            )


def latency_table(results):
    yield "Median / 99th percentile", *_NAMES.values()
    readers = {"socket": "a bare socket", "llmretry": "llmretry", "sdk": "the SDK"}
    for reader, name in readers.items():
        yield f"A token's delay, {name}", *(_spread(row[reader]) for row in results["delay"])
    for name, rows in _grouped(
        sorted(results["deadlines"], key=itemgetter("deadline")), "deadline"
    ):
        yield f"Lateness of ``{name}``", *map(_spread, rows)


def batch_table(results):
    yield "Prompts", "Run", "Time", "Peak MB", "Requests"
    for row in results["long-batches"]:
        figures = duration(row["seconds"]), f"{row['peak_mb']:.0f}", f"{row['requests']:,}"
        yield f"{row['size']:,}", row["run"], *figures


def faults_table(everything):
    yield "Cases", "Count", *CONTENDERS
    for title, rows in (*_grouped(everything, "group"), ("**Right in all**", everything)):
        yield title, len(rows), *(sum(row[name]["is_right"] for row in rows) for name in CONTENDERS)
    misses = [
        Counter(row[name]["outcome"] for row in everything if not row[name]["is_right"])
        for name in CONTENDERS
    ]
    for outcome, title in _MISSES.items():
        yield title, "", *(counts[outcome] for counts in misses)


def _grouped(rows, field):
    return [(value, list(group)) for value, group in groupby(rows, itemgetter(field))]


def _ratio(row):
    return f"{row['ratio']:#.3g}".rstrip(".")


def _spread(figures):
    return f"{duration(figures['median'])} / {duration(figures['p99'])}"
