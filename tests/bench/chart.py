"""Draws the README's chart of each call's wait through a hang, from the saved results."""

import csv

from .results import FOLDER

#: Each library in the results, with its label.
ROWS = {
    "llmretry": "llmretry",
    "SDK": "A loop over the OpenAI SDK",
    "Router": "LiteLLM Router",
    "Router, 5 s cooldown": "Router, tuned: 5 s cooldown",
    "Router, 30 s cooldown": "Router, tuned: 30 s cooldown",
}
COLOURS = {"primary": "#1f6fb2", "fallback": "#d9730d"}
#: The seconds that are shown, and those of the hang.
FIRST, LAST, HANG = -3, 20, 15
LEFT, TOP, WIDTH, ROW_HEIGHT = 190, 58, 560, 54


def draw():
    with (FOLDER / "waits.csv").open(encoding="utf-8") as file:
        calls = [row for row in csv.DictReader(file) if row["Library"] in ROWS]
    longest = max(float(call["Seconds"]) for call in calls)
    bottom, per_second = TOP + len(ROWS) * ROW_HEIGHT, (ROW_HEIGHT - 8) / longest
    parts = [
        f'<rect width="100%" height="100%" fill="white"/>'
        f'<rect x="{_x(0)}" y="{TOP}" width="{_x(HANG) - _x(0):.1f}" height="{bottom - TOP}" '
        'fill="#f1f1f1"/>',
        _text(10, 20, "How long each call waits while the primary hangs for 15 s", bold=True),
        _text(10, 40, f"One bar for each call. The tallest is {longest:.1f} s. Answered by the"),
        _text(_x(9), 40, "primary", COLOURS["primary"], bold=True),
        _text(_x(11.5), 40, "fallback", COLOURS["fallback"], bold=True),
        *(_text(_x(time) - 6, bottom + 18, f"{time} s") for time in range(0, LAST + 1, 5)),
    ]
    for number, (name, label) in enumerate(ROWS.items(), 1):
        floor = TOP + number * ROW_HEIGHT
        parts.append(_text(10, floor - 4, label))
        for call in calls:
            if call["Library"] == name and FIRST <= (began := float(call["Began"])) <= LAST:
                height = max(float(call["Seconds"]) * per_second, 2)
                parts.append(
                    f'<rect x="{_x(began)}" y="{floor - height:.1f}" width="2.4" '
                    f'height="{height:.1f}" fill="{COLOURS.get(call["Answered by"], "red")}"/>'
                )
    (FOLDER / "waits.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 30}" '
        f'height="{bottom + 28}" font-family="sans-serif" font-size="12">\n'
        + "\n".join(parts)
        + "\n</svg>\n",
        encoding="utf-8",
    )


def _x(seconds):
    return round(LEFT + (seconds - FIRST) / (LAST - FIRST) * WIDTH, 1)


def _text(x, y, words, colour="#222", bold=False):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}" fill="{colour}"{weight}>{words}</text>'


if __name__ == "__main__":
    draw()
