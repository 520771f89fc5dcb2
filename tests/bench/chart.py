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
#: Each kind of call, with its colour and its words in the legend.
KINDS = {
    "primary": ("#1f6fb2", "quick, from the primary"),
    "fallback": ("#7fb8a4", "quick, from the fallback"),
    "slow": ("#c8372d", "waited over half a second"),
}
#: The seconds that are shown, and those of the hang.
FIRST, LAST, HANG = -3, 20, 15
LEFT, TOP, WIDTH, ROW_HEIGHT = 190, 56, 560, 36


def draw():
    with (FOLDER / "waits.csv").open(encoding="utf-8") as file:
        calls = [row for row in csv.DictReader(file) if row["Library"] in ROWS]
    bottom = TOP + len(ROWS) * ROW_HEIGHT
    parts = [
        '<rect width="100%" height="100%" fill="white"/>'
        f'<rect x="{_x(0)}" y="{TOP}" width="{_x(HANG) - _x(0):.1f}" height="{bottom - TOP}" '
        'fill="#f1f1f1"/>',
        _text(
            10, 20, "The primary hangs for 15 s. Each bar is a call, as long as it took.", bold=True
        ),
        *(
            _text(LEFT + 180 * number, 44, f"■ {words}", colour)
            for number, (colour, words) in enumerate(KINDS.values())
        ),
        *(_text(_x(time) - 6, bottom + 18, f"{time} s") for time in range(0, LAST + 1, 5)),
    ]
    for number, (name, label) in enumerate(ROWS.items(), 1):
        top = TOP + (number - 1) * ROW_HEIGHT + 7
        parts.append(_text(10, top + 15, label))
        for call in calls:
            if call["Library"] == name and FIRST <= (began := float(call["Began"])) <= LAST:
                seconds = float(call["Seconds"])
                colour, _ = KINDS["slow" if seconds > 0.5 else call["Answered by"]]
                width = max(_x(began + seconds) - _x(began), 1.5)
                parts.append(
                    f'<rect x="{_x(began)}" y="{top}" width="{width:.1f}" height="22" '
                    f'fill="{colour}"/>'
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
