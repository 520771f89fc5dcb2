"""Where each cloud is, and as whom we call it."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import pytest

import llmretry
from llmretry import AuthError, ConfigError
from llmretry._providers.endpoint import resolve
from llmretry.testing import Status

from ...support import PATIENCE, SHORT, eventually, failure_of

CLAUDE = "bedrock:global.anthropic.claude-sonnet-5-5"
GEMINI = "vertex:gemini-3.8-flash"


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
def test_the_location_picks_the_host_and_the_host_the_location(
    project, monkeypatch, location, host
):
    url = f"https://{host}/v1/projects/acme/locations/{location or 'global'}/publishers/anthropic/"
    if location:
        assert resolve("vertex:claude-x", None, f"https://{host}", "k").urls[True].startswith(url)
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    assert resolve("vertex:claude-x", api_key="k").urls[True].startswith(url)


def test_the_region_comes_from_the_host_the_variable_or_the_profile(aws, monkeypatch):
    assert resolve(CLAUDE).base.netloc == "bedrock-runtime.eu-west-1.amazonaws.com"
    private = "https://vpce-1.bedrock-runtime.us-gov-west-1.vpce.amazonaws.com"
    assert resolve(CLAUDE, None, private).cloud.region == "us-gov-west-1"
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(ConfigError, match="AWS_REGION"):
        resolve(CLAUDE)
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\nregion = ap-south-1\n")
    assert resolve(CLAUDE).base.netloc == "bedrock-runtime.ap-south-1.amazonaws.com"


def test_foundry_is_found_by_its_resource(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-foundry")
    with pytest.raises(ConfigError, match="ANTHROPIC_FOUNDRY_RESOURCE"):
        resolve("foundry:m")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "acme")
    with pytest.raises(ConfigError, match="ANTHROPIC_FOUNDRY_API_KEY"):
        resolve("foundry:m")
    url = resolve("foundry:m", api_key="k").urls[True]
    assert url == "https://acme.services.ai.azure.com/anthropic/v1/messages"


@pytest.mark.parametrize(
    ("model", "key", "settings", "words"),
    [
        ("bedrock:us.amazon.nova-pro-v1:0", "k", {}, r"only Claude.*openai/v1"),
        ("vertex:meta/llama-4", "k", {}, "only Gemini and Claude"),
        (CLAUDE, "", {}, "empty"),
        (GEMINI, " ", {}, "empty"),
        (CLAUDE, "k", {"AWS_REGION": "a.example/"}, "AWS_REGION must be a plain name"),
        (GEMINI, "k", {"GOOGLE_CLOUD_PROJECT": ""}, "GOOGLE_CLOUD_PROJECT"),
    ],
)
def test_bad_settings_are_reported_at_once(aws, project, monkeypatch, model, key, settings, words):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=words):
        resolve(model, api_key=key)


@pytest.mark.parametrize(
    ("model", "module", "extra"), [(CLAUDE, "botocore", "aws"), (GEMINI, "google.auth", "google")]
)
def test_a_missing_extra_is_named(monkeypatch, model, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"llmretry\[{extra}\]"):
        resolve(model)


def test_a_bedrock_key_is_used_before_a_signature(aws, serve, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "the-key")
    provider = serve("Hi")
    provider.client("bedrock", api_key=None).complete("Hi")
    assert provider.requests[0].headers["authorization"] == "Bearer the-key"
    assert "x-amz-security-token" not in provider.requests[0].headers


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
def test_an_empty_key_never_means_the_default_credentials(aws, tokens, serve, cloud):
    provider = serve("Hi")
    error = failure_of(provider.client(cloud, api_key=lambda: "").complete, "Hi")
    assert (type(error), provider.requests, tokens.asked) == (ConfigError, [], 0)


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
def test_without_credentials_the_fallback_answers(aws, serve, monkeypatch, cloud):
    pytest.importorskip("google.auth")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    provider = serve("Hi")
    client = provider.client(cloud, api_key=None)
    with pytest.raises(ConfigError, match="credentials were found"):
        client.complete("Hi")
    assert client.with_options(fallbacks=[provider.client()]).complete("Hi").model == "scripted"


@pytest.mark.parametrize(("cloud", "secret"), [("bedrock", "session"), ("vertex", "token-1")])
def test_a_cloud_secret_is_in_no_error_log_or_pickle(aws, tokens, serve, caplog, cloud, secret):
    caplog.set_level("DEBUG")
    provider = serve(lambda request: Status(403, {"message": str([*request.headers.values()])}))
    client = provider.client(cloud, api_key=None)
    error = failure_of(client.complete, "Hi")
    assert f"made-up-{secret}" in str(provider.requests[0].headers)
    shown = traceback.TracebackException.from_exception(error, capture_locals=True).format()
    assert (type(error), "made-up-" in "".join(shown)) == (AuthError, False)
    assert "made-up-" not in caplog.text
    stored = pickle.dumps(client)
    assert b"made-up-" not in stored and b"PRIVATE KEY" not in stored
    with pickle.loads(stored) as copy:
        assert type(failure_of(copy.complete, "Hi")) is AuthError


def test_aws_keys_from_a_file_with_windows_line_ends_are_trimmed(aws, serve, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN":
        monkeypatch.setenv(name, f"{os.environ[name]}\r")
    provider = serve("Hi")
    provider.client("bedrock", api_key=None).complete("Hi")
    assert provider.requests[0].headers["x-amz-security-token"] == "made-up-session"
    assert "Credential=AKIAMADEUP/" in provider.requests[0].headers["authorization"]


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
def test_a_token_that_no_header_can_hold_is_not_quoted(aws, tokens, serve, monkeypatch, cloud):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up\nsession")
    tokens.faults = [(200, {"access_token": "made-up\ntoken", "expires_in": 3600})]
    error = failure_of(serve("Hi").client(cloud, api_key=None).complete, "Hi")
    shown = traceback.TracebackException.from_exception(error, capture_locals=True).format()
    assert (type(error), "made-up" in "".join(shown)) == (ConfigError, False)


def test_a_failing_aws_helper_is_not_quoted(aws, serve, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    helper = f"{sys.executable} -c \"raise SystemExit('made-up-secret')\""
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\ncredential_process = {helper}\n")
    error = failure_of(serve("Hi").client("bedrock", api_key=None).complete, "Hi")
    assert (type(error), error.__context__) == (AuthError, None)
    assert "made-up" not in str(error)


def test_calls_that_start_together_share_one_token(tokens, serve, monkeypatch):
    monkeypatch.setattr("llmretry._providers.clouds.cloud._SHARED_SEARCH_TIME", PATIENCE)
    provider = serve("Hi")
    client = provider.client("vertex", api_key=None)
    assert [reply.text for reply in client.map(["Hi"] * 8, 8)] == ["Hi"] * 8
    client.with_options(model="gemini-3.8-flash").complete("Hi")
    assert {r.headers["authorization"] for r in provider.requests} == {"Bearer made-up-token-1"}
    assert tokens.asked == 1


def test_a_token_is_refreshed_as_it_expires(tokens, serve):
    tokens.lifetime, provider = 1, serve(Status(500), "Hi")
    provider.client("vertex", api_key=None).complete("Hi")
    sent = [request.headers["authorization"] for request in provider.requests]
    assert sent == ["Bearer made-up-token-1", "Bearer made-up-token-2"]


def test_refused_credentials_are_an_auth_error(tokens, serve):
    tokens.faults = [(400, {"error": "invalid_grant", "error_description": "made-up-secret"})]
    error = failure_of(serve("Hi").client("vertex", api_key=None).complete, "Hi")
    assert (type(error), tokens.asked) == (AuthError, 1)
    assert "invalid_grant" in str(error) and "made-up" not in str(error)


def test_a_token_service_that_drops_the_connection_is_tried_again(tokens, serve):
    tokens.faults = [(None, None)]
    tokens.released.set()
    assert len(serve("Hi").client("vertex", api_key=None).complete("Hi").attempts) == 2


def test_a_hung_token_service_meets_the_deadline_and_holds_up_no_later_call(
    tokens, serve, monkeypatch
):
    tokens.faults = [(None, None)]
    client = serve("Hi").client("vertex", api_key=None, max_retries=0)
    with pytest.raises(llmretry.StartTimeout):
        client.with_options(start_timeout=SHORT).complete("Hi")
    eventually(lambda: tokens.asked)
    for wait in SHORT, PATIENCE:  # only the first of these waits for the hung one
        monkeypatch.setattr("llmretry._providers.clouds.cloud._SHARED_SEARCH_TIME", wait)
        assert client.with_options(start_timeout=PATIENCE / 2).complete("Hi").text == "Hi"


@pytest.mark.posix
def test_a_hung_aws_helper_meets_the_deadline(aws, serve, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    os.mkfifo(pipe := tmp_path / "keys")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\ncredential_process = cat {pipe}\n")
    provider = serve("Hi")
    client = provider.client("bedrock", api_key=None, start_timeout=SHORT, max_retries=0)
    error = failure_of(client.complete, "Hi")
    pipe.write_text('{"Version": 1, "AccessKeyId": "late", "SecretAccessKey": "late"}')
    assert (type(error), provider.requests) == (llmretry.StartTimeout, [])


def test_claude_and_gemini_on_vertex_each_read_their_own_variables_first(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "other")
    monkeypatch.setenv("CLOUD_ML_REGION", "europe-west1")
    gemini, claude = resolve(GEMINI, api_key="k"), resolve("vertex:claude-x", api_key="k")
    assert gemini.urls[True].startswith("https://us-east5-aiplatform.googleapis.com/v1beta1/")
    assert "/projects/acme/locations/us-east5/" in gemini.urls[True]
    assert claude.urls[True].startswith("https://europe-west1-aiplatform.googleapis.com/v1/")
    assert "/projects/other/locations/europe-west1/" in claude.urls[True]
    monkeypatch.setenv("CLOUD_ML_REGION", "changed-later")
    assert gemini.sibling("vertex:claude-x").urls == claude.urls
    assert claude.sibling(GEMINI).urls == gemini.urls


@pytest.mark.parametrize("gateway", ["http://127.0.0.1:1/vertex", "http://127.0.0.1:1/v1"])
def test_claude_on_vertex_goes_through_its_own_gateway(project, monkeypatch, gateway):
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", gateway)
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", "http://127.0.0.1:2")
    gemini = resolve(GEMINI, api_key="k")
    assert gemini.base.port == 2
    for claude in resolve("vertex:claude-x", api_key="k"), gemini.sibling("vertex:claude-x"):
        assert claude.urls[True].startswith(f"{gateway}/projects/acme/")
    assert resolve("vertex:claude-x", None, "http://127.0.0.1:3", "k").base.port == 3
