"""Turn the saved results into the manual's chart and tables."""

import csv
from collections import Counter
from itertools import groupby
from operator import itemgetter

from . import PROTOCOLS
from .contenders import CONTENDERS
from .results import FOLDER, duration, load

_NAMES = dict(zip(PROTOCOLS, ("Chat", "Responses", "Anthropic", "Gemini"), strict=True))
_COLOURS = dict(zip(PROTOCOLS, ("#0072b2", "#56b4e9", "#d55e00", "#009e73"), strict=True))
_MISSES = {
    "raised": "Raised where an answer was possible",
    "resent": "Resent wrongly",
    "hung": "Hung",
    "wrong": "Silently wrong",
}


def speed_table(results):
    yield "Work", "llmretry, Chat", "SDK, Chat", *_NAMES.values(), "Target"
    for title, rows in _grouped(results["rows"], "title"):
        chat = rows[0]
        costs = (f"{duration(chat[side])} a {chat['unit']}" for side in ("llmretry", "sdk"))
        yield title, *costs, *(_ratio(row) for row in rows), f"{chat['target']:g}"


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


def faults_table(results):
    yield "Cases", "Count", *CONTENDERS
    everything = results["rows"]
    for title, rows in (*_grouped(everything, "group"), ("**Right in all**", everything)):
        yield title, len(rows), *(sum(row[name]["is_right"] for row in rows) for name in CONTENDERS)
    misses = [
        Counter(row[name]["outcome"] for row in everything if not row[name]["is_right"])
        for name in CONTENDERS
    ]
    for outcome, title in _MISSES.items():
        yield title, "", *(counts[outcome] for counts in misses)


def speed_chart(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    workloads = _grouped(results["rows"], "title")
    for place, (_, rows) in enumerate(workloads):
        for row, offset in zip(rows, (-0.3, -0.1, 0.1, 0.3), strict=True):
            protocol, ratio = row["protocol"], row["ratio"]
            style = {"color": _COLOURS[protocol], "label": None if place else _NAMES[protocol]}
            axes.barh(place + offset, ratio - 1, 0.18, left=1, **style)
            clear_of_target = max(ratio, row["target"]) * 1.03
            axes.text(clear_of_target, place + offset, _ratio(row), va="center", fontsize=8)
    targets = [rows[0]["target"] for _, rows in workloads]
    places = range(len(workloads))
    tops, bottoms = ([place + edge for place in places] for edge in (-0.45, 0.45))
    axes.vlines(targets, tops, bottoms, color="black", linewidth=1.2, label="Target")
    ratios = [row["ratio"] for row in results["rows"]]
    ticks = 1, 2, 3, 5, 10, 20, 50
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlim(min(1, *ratios), max(*ratios, *targets) * 1.3)
    axes.minorticks_off()
    axes.set_xlabel("The official SDK's CPU over llmretry's (log scale, higher is better)")
    axes.set_yticks(places, [title for title, _ in workloads])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    return figure


def _grouped(rows, field):
    return [(value, list(group)) for value, group in groupby(rows, itemgetter(field))]


def _ratio(row):
    """With every figure that was saved, so that a near miss is not rounded up to its target."""
    return f"{row['ratio']:#.3g}".rstrip(".")


def _spread(figures):
    return f"{duration(figures['median'])} / {duration(figures['p99'])}"


#: Each table, and the benchmark that it is drawn from.
TABLES = {
    "speed": (speed_table, "speed"),
    "wide": (wide_table, "wide"),
    "latency": (latency_table, "wide"),
    "batch": (batch_table, "wide"),
    "faults": (faults_table, "faults"),
}


def main():
    import matplotlib

    try:
        saved = {source: load(source) for _, source in TABLES.values()}
    except FileNotFoundError as error:
        raise SystemExit(f"No {error.filename}. Run that benchmark with --save.") from None
    for name, (table, source) in TABLES.items():
        with (FOLDER / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table(saved[source]))
    matplotlib.rcParams["svg.hashsalt"] = "llmretry"  # the same results give the same file
    speed_chart(saved["speed"]).savefig(FOLDER / "speed.svg", metadata={"Date": None})
    print(f"Wrote speed.svg and {len(TABLES)} tables in {FOLDER}")


if __name__ == "__main__":
    main()
