"""How large a batch's input may be. Each refusal completes a sentence that names the place."""

MOST_ROWS = 5_000_000
LARGEST_ROW = 64 << 20
LARGEST_FILE = 8 << 30

TOO_MANY_ROWS = f"has more than {MOST_ROWS:,} rows. Split it into several jobs"
ROW_TOO_LARGE = f"is larger than {LARGEST_ROW >> 20} MB, which is the most that a row may be"
FILE_TOO_LARGE = f"is larger than {LARGEST_FILE >> 30} GB. Split it into several jobs"


class RowError(Exception):
    """A fault in one row of the input. Its message completes "line 3 ..."."""

    def __init__(self, number: int, message: object) -> None:
        super().__init__(str(message).rstrip("."))
        self.number = number
