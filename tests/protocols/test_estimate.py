"""The guess at a request's input tokens."""

import json

import pytest

from llmretry._protocols.requests.estimate import estimate_tokens

BASE64, PROSE = "QUJD" * 10_000, "word " * 8000
ATTACHMENTS = [
    {"url": f"data:image/png;base64,{BASE64}"},
    {"data": BASE64},
    {"signature": BASE64},
    {"thoughtSignature": BASE64},
    {"encrypted_content": BASE64},
]


def tokens(*parts):
    return estimate_tokens(json.dumps(parts, separators=(",", ":")).encode())


@pytest.mark.parametrize("attachment", ATTACHMENTS)
@pytest.mark.parametrize("short_ones", [0, 1, 570, 3000])
def test_base64_costs_the_same_whatever_its_length_and_place(attachment, short_ones):
    around = ["word"] * short_ones
    added = tokens(*around, attachment, attachment, *around) - tokens(*around, *around)
    assert added == pytest.approx(2000, abs=20)


@pytest.mark.parametrize("text", [PROSE, BASE64, f"See data:image/png;base64,{BASE64}"])
def test_text_costs_by_its_length(text):
    assert tokens({"text": text}) == pytest.approx(10_000, abs=20)


def test_a_body_with_no_quotation_mark_costs_by_its_length():
    assert estimate_tokens(PROSE.encode()) == 10_000
