"""What the tests of the real model share."""

import pytest

both_routes = pytest.mark.parametrize("url", ["direct", "nginx"], indirect=True)

#: At temperature 0 the model answers this in a sentence, with "Paris" in it.
QUESTION = "Name the capital of France."
#: And to this it goes on for hundreds of tokens.
STORY = "Write a long story about a dragon."


def outcomes(result):
    """How each attempt of a reply or an error ended."""
    return [attempt.outcome for attempt in result.attempts]
