"""The ``config`` command."""

import os
from pathlib import Path

import pytest

import llmretry

from ..call.simulator import HANG, World
from ..commands import run

STORED = Path(__file__).parents[1] / "stored"


def test_config_shows_what_a_file_resolves_to_and_never_the_key(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text(
        "base_url: http://127.0.0.1:1/v1?key=sk-secret\nmodel: m\napi_key_env: MY_KEY\n"
        "chat_endpoint_path: /gateway/responses\n"
    )
    code, out, _ = run("config", path, env=os.environ | {"MY_KEY": "sk-secret"})
    shown = dict(map(str.strip, line.split(":", 1)) for line in out.splitlines())
    assert (code, "sk-secret" in out) == (0, False)
    assert shown["url"] == "http://127.0.0.1:1/v1/gateway/responses?..."
    assert (shown["protocol"], shown["start_timeout"]) == ("responses", "60 s")
    assert shown["longest wait"].startswith("631 s")  # five times 60 s, one of 300 s, and backoff


def shown_for(path, **environment):
    code, out, err = run("config", path, env=os.environ | environment)
    assert (code, err) == (0, "")
    return dict(map(str.strip, line.split(":", 1)) for line in out.splitlines())


def test_config_shows_the_connection_without_its_secrets():
    shown = shown_for(STORED / "provider-2.yaml")
    assert "NOT CHECKED" in shown["verify"]
    assert shown["proxies"] == "proxy.example.com:3128 for https"
    assert (shown["headers"], shown["extra_body"]) == ("x-team, x-api-version", "top_k, min_p")
    assert (shown["hedge"], "ignored" in shown) == ("2.5 s", False)
    assert shown["longest wait"].startswith("200 s")  # six times 20 s, a hedge, and backoff


def test_config_lists_the_keys_that_it_ignored():
    shown = shown_for(STORED / "provider-1.yaml")
    assert shown["ignored"].startswith("owner, model_source, verify (it is read only as true,")
    assert "header (the key that is read is headers)" in shown["ignored"]
    assert (shown["hedge"], "verify" in shown) == ("off", False)


def test_config_shows_the_limits_the_prices_and_every_other_model():
    code, out, err = run("config", STORED / "provider-3.yaml")
    rows = [" ".join(line.split()) for line in out.replace(f"{STORED}{os.sep}", "").splitlines()]
    assert (code, err, "secret" in out) == (0, "", False)
    in_order = [
        f"memory: state{os.sep}llm",
        "requests_per_minute: 500",
        "tokens_per_minute: 2,000,000",
        "prices: input 3, output 15, cached 0.3 for a million tokens",
        "priority: low",
        "replica: provider-3.yaml: replicas[0]",
        "url: https://west.example.com/v1/chat/completions",
        "key: from WEST_KEY (NOT SET)",
        "fallback: small",
        "fallback: provider-3.yaml: fallbacks[1]",
        "model: claude-sonnet-5-5",
        "fallback: provider-2.yaml",
        "verify: false (the server is NOT CHECKED)",
    ]
    assert [row for row in rows if row in in_order] == in_order
    assert "hedge: 2.5 s" not in rows  # a fallback's file does not set the call's hedge


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://me:hun/t@er@cache:6379/2", "redis://...@cache:6379/2"),
        ("rediss://cache/0?password=hunter", "rediss://cache/0?..."),
        ("redis://cache?password=hun@ter", "redis://..."),
    ],
)
def test_config_hides_the_password_of_redis(tmp_path, url, shown):
    (path := tmp_path / "p.yaml").write_text(f"model: vllm:m\nmemory: '{url}'")
    assert shown_for(path)["memory"] == shown


@pytest.mark.parametrize(
    ("text", "key", "shown"),
    [
        ("model: openai:x", "sk-secret", "from OPENAI_API_KEY (set)"),
        ("model: openai:x", "", "from OPENAI_API_KEY (NOT SET)"),
        ("model: openai:x\napi_key_env: MINE", "sk-secret", "from MINE (NOT SET)"),
        ("model: openai:x\nbase_url: http://127.0.0.1:1", "sk-secret", "none is sent"),
        ("model: vllm:x", "", "from VLLM_API_KEY (not set, so none is sent)"),
    ],
)
def test_config_names_the_variable_that_a_client_would_read(tmp_path, text, key, shown):
    (path := tmp_path / "p.yaml").write_text(text)
    assert shown_for(path, OPENAI_API_KEY=key)["key"] == shown


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hedge: 15\nstart_timeout: 20",
        "hedge: 1\nstart_timeout: 2",
        "fallbacks: [b]\nstart_timeout: 20",
        "replicas: [b]\nfallbacks: [{model: c, base_url: 'http://127.0.0.1:1', start_timeout: 90}]",
    ],
)
def test_no_call_to_silent_servers_takes_longer_than_config_says(tmp_path, text):
    (path := tmp_path / "p.yaml").write_text(f"model: a\nbase_url: http://127.0.0.1:1\n{text}")
    promised = float(shown_for(path)["longest wait"].split()[0])
    worlds = [World(seed, a=HANG, b=HANG, c=HANG) for seed in range(20)]
    for world in worlds:
        world.call(llmretry.Client.from_config(path, memory=False))
    assert promised / 3 < max(world.now for world in worlds) <= promised
