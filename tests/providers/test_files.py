"""Provider files."""

import json
import shutil
from pathlib import Path

import pytest

import llmretry
from llmretry import Client, ConfigError, Policy
from llmretry._providers import files
from llmretry.testing import Pause, Status

from ..http.pki import Pki
from ..support import SHORT, failure_of

STORED = Path(__file__).parents[1] / "stored"
BASE = "name: gateway\ndriver: openaicompat\nbase_url: {url}/v1\nmodel: m\n"


@pytest.fixture
def load(tmp_path):
    def load(more="", url="http://127.0.0.1:1", base=BASE, **overrides):
        path = tmp_path / "provider.yaml"
        path.write_text(base.format(url=url) + more)
        return Client.from_config(path, **overrides)

    return load


def test_no_timing_fields_mean_the_defaults(load):
    policy = load().policy
    assert policy == Policy()
    assert (policy.max_retries, policy.start_timeout, policy.idle_timeout) == (5, 60, 300)


@pytest.mark.parametrize(
    ("more", "fields"),
    [
        ("generate_max_retries: 0\ngenerate_start_timeout_sec: -1\ngenerate_idle_timeout_sec:", {}),
        (
            "generate_max_retries: 2\ngenerate_idle_timeout_sec: '9'",
            {"max_retries": 2, "idle_timeout": 9},
        ),
        ("generate_max_retries: 0\nmax_retries: 0", {"max_retries": 0}),
        ("maxRetries: 0", {"max_retries": 0}),
        (
            "requestTimeoutMs: 1500",
            dict.fromkeys(("start_timeout", "request_timeout", "idle_timeout"), 1.5),
        ),
        (
            "requestTimeoutMs: 2000\nstreamIdleTimeoutMs: 9000\nstart_timeout: 2",
            {"start_timeout": 2, "request_timeout": 2, "idle_timeout": 9},
        ),
        ("idle_timeout: null\ntotal_timeout: 25", {"idle_timeout": None, "total_timeout": 25}),
        ("model_source: discover\ndiscovery_endpoint_path: /models\nowner: me\ntimeout: 3", {}),
    ],
)
def test_spellings_of_the_policy(load, more, fields):
    assert load(more).policy == Policy(**fields)


@pytest.mark.parametrize(
    ("more", "protocol", "path"),
    [
        ("", "chat", "/v1/chat/completions"),
        ("chat_api_mode: ' Responses '", "responses", "/v1/responses"),
        ("chat_endpoint_path: /gateway/chat/completions", "chat", "/v1/gateway/chat/completions"),
        ("chat_endpoint_path: gateway//responses/", "responses", "/v1/gateway/responses"),
        ("chat_api_mode: responses\nchat_endpoint_path: /text", "responses", "/v1/text"),
        (
            "chat_api_mode: chat_completions\nchat_endpoint_path: /responses",
            "chat",
            "/v1/responses",
        ),
        ("chat_endpoint_path: /", "chat", "/v1"),
    ],
)
def test_the_mode_and_the_path(serve, load, more, protocol, path):
    provider = serve("Hi")
    assert load(more, provider.url).complete("Hi").text == "Hi"
    assert [(r.protocol, r.path) for r in provider.requests] == [(protocol, path)]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("chat_endpoint_path: /text", "Set chat_api_mode"),
        ("chat_endpoint_path: https://other.example/responses", "plain path"),
        ("chat_endpoint_path: /../responses", "plain path"),
        ("chat_api_mode: chat", "chat_api_mode is wrong.*'chat_completions'"),
        ("generate_start_timeout_secs: 5", "Did you mean 'generate_start_timeout_sec'"),
        ("Base_URL: x", "Did you mean 'base_url'"),
        ("modle: x", "Did you mean 'model'"),
        ("maxRetrys: 1", "Did you mean 'maxRetries'"),
        ("maxRetries: 1\ngenerate_max_retries: 2", "generate_max_retries and maxRetries disagree"),
        ("start_timeout: 60s", "start_timeout must be a plain number"),
        ("max_retries: 1.5", "max_retries is wrong"),
        ("verify: gone.pem", r"gone\.pem: No such file"),
        ("cert: keys/gone.crt", "Cannot load cert"),
        ("proxies: {https: 'ftp://me:sk-secret@host'}", "proxy's URL"),
        ("model: again", "model is given twice"),
        ("api_key: sk-secret", "api_key_env instead"),
        ("api_key_env: sk-secret", "variable's name"),
        ("api_key_env: NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE"),
        ('a: "sk-secret\nb: [', "line 6 is not valid YAML"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(load, more, words):
    with pytest.raises(ConfigError, match=rf"provider\.yaml: .*{words}") as caught:
        load(more)
    assert "sk-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "keys and values"), ("- a", "keys and values"), ("model: m", "base_url is missing")],
)
def test_a_file_that_is_no_provider(load, text, words):
    with pytest.raises(ConfigError, match=words):
        load(base=text)


def test_the_key_comes_only_from_the_named_variable(serve, load, monkeypatch):
    provider = serve("Hi")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-vendors")
    monkeypatch.setenv("GATEWAY_KEY", "the-gateways")
    base = "driver: Anthropic\nbase_url: {url}\nmodels:\n- id: first\n  name: First\n- id: second\n"
    assert load("", provider.url, base).complete("Hi").model == "first"
    assert (
        load("api_key_env: GATEWAY_KEY", provider.url, base, model="x").complete("Hi").model == "x"
    )
    assert [r.headers.get("x-api-key") for r in provider.requests] == [None, "the-gateways"]


def test_a_vendors_driver_needs_no_address(load):
    assert "api.anthropic.com" in repr(load(base="driver: anthropic\nmodel: m"))


def test_a_slow_gateway_works_once_its_start_timeout_is_raised(serve, load):
    url = serve([Pause(SHORT * 3), "Hi"]).url
    error = failure_of(
        load(f"generate_start_timeout_sec: {SHORT}", url, max_retries=0).complete, "Hi"
    )
    assert (type(error), error.provider) == (llmretry.StartTimeout, "gateway")
    assert load("generate_start_timeout_sec: 20", url).complete("Hi").text == "Hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["p.yaml", "p.JSON"])
def test_files_as_people_save_them(tmp_path, name, encoding):
    fields = {"base_url": "http://127.0.0.1:1", "model": "é", "max_retries": 1}
    text = (
        json.dumps(fields, indent="\t")
        if "JSON" in name
        else "\n\n".join(f"{k}: {v} " for k, v in fields.items())
    )
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    client = Client.from_config(tmp_path / name)
    assert (client.model, client.policy.max_retries) == ("é", 1)


def test_a_file_of_the_first_version_opens_with_its_applications_keys(monkeypatch, caplog):
    monkeypatch.setenv("GATEWAY_KEY", "key")
    client = Client.from_config(STORED / "provider-1.yaml")
    assert client.model == "deepseek-chat"
    assert client.policy == Policy(max_retries=2, start_timeout=90, idle_timeout=45)
    file = files.load(STORED / "provider-1.yaml")
    assert (file.protocol, file.options) == ("responses", {})
    assert "headers is ignored: it is read only as a mapping" in caplog.text
    assert "owner" not in caplog.text


def test_a_file_of_the_third_version():
    options = files.load(STORED / "provider-3.yaml").options
    (replica,), (small, named, filed) = options.pop("replicas"), options.pop("fallbacks")
    assert options == {
        "memory": str(STORED / "state" / "llm"),
        "requests_per_minute": 500,
        "tokens_per_minute": 2_000_000,
        "priority": "low",
        "prices": {"input": 3, "output": 15, "cached": 0.3},
    }
    assert (replica.fields.name, replica.fields.api_key_env) == ("west", "WEST_KEY")
    assert replica.options == {"headers": {"x-api-version": "2024-10-21"}}
    assert (small, filed.fields.name) == ("small", "gateway")
    endpoint, settings = named.resolve({"api_key": "k"})
    assert (endpoint.base.netloc, settings) == ("api.anthropic.com", {"start_timeout": 20})


def test_a_file_of_the_second_version():
    assert files.load(STORED / "provider-2.yaml").options == {
        "verify": False,
        "proxies": {"https": "http://me:secret@proxy.example.com:3128"},
        "headers": {"x-team": "search", "x-api-version": "2024-10-21"},
        "extra_body": {"top_k": 40, "min_p": 0.05},
        "hedge": 2.5,
    }


@pytest.mark.parametrize(
    "more",
    [
        "hedge: 0",
        "hedge: [a]",
        "verify: {a: b}",
        "verify: https://app.example.com/verify",
        "verify: /api/verify",
        "verify: provider.yaml",
        "verify: .",
        "cert: production",
        "cert: example.com",
        "proxies: {allowed: a}",
        "proxies: {http: 3}",
        "cert: [gold, silver]",
        "proxies: [a, b]",
        "proxies: {eu: 1}",
        "headers: {First Name: a}",
        "headers: &loop {a: *loop}",
        "extra_body: text",
        "fallbacks: true",
        "fallbacks: [{big: [small]}]",
        "fallback: small",
        "replicas: 3",
        "memory: 512Mi",
        "memory: {turns: 5}",
        "memory: postgres://db/app",
        "priority: 1",
        "tokens_per_minute: 60,000",
        "requests_per_minute: 0",
        "prices: {small: 3}",
        "Verify: a\nproxy: b\ncerts: c\nextraBody: d\nledge: e",
    ],
)
def test_an_applications_own_use_of_a_key_is_ignored_with_a_warning(load, more, caplog):
    assert load(more).policy == Policy()
    assert f"{more.partition(':')[0]} is ignored" in caplog.text


@pytest.mark.parametrize(
    ("text", "hedge"), [("true", True), ("'False'", False), ("2", 2), ("'0.5'", 0.5), ("", False)]
)
def test_hedge(load, text, hedge):
    assert repr(load(f"hedge: {text}").policy.hedge) == repr(hedge)


def test_headers_and_extra_body_are_sent_as_written_and_overrides_add(serve, load):
    provider = serve("Hi")
    more = (
        "headers: {X-A: 007, X-B: 1.10, X-C: 2023-06-01, X-D: file, X-E: true}\n"
        "extra_body: {a: {b: 1e-3, c: off, d: 1}, e: 2023-06-01, f: true, g: {50256: -100}}"
    )
    load(more, provider.url, headers={"x-D": "code"}, extra_body={"a": {"d": 2}}).complete("Hi")
    (request,) = provider.requests
    sent = [request.headers[f"x-{name}"] for name in "abcde"]
    assert sent == ["007", "1.10", "2023-06-01", "code", "true"]
    assert [request.json[name] for name in "aefg"] == [
        {"b": 0.001, "c": "off", "d": 2},
        "2023-06-01",
        True,
        {"50256": -100},
    ]


def test_paths_start_at_the_file(serve, load, tmp_path, monkeypatch):
    pki = Pki(tmp_path / "pki")
    provider = serve("Hi", tls=pki.server(requires_cert=True))
    for path in pki.authority, *pki.pair("alice"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir("/")
    client = load("verify: authority.pem\ncert: [alice.crt, ./alice.key]", provider.url)
    assert client.complete("Hi").text == "Hi"


def test_certificates_are_known_by_what_they_hold_whatever_their_name(tmp_path):
    pki = Pki(tmp_path / "trusted")
    pki.single("alice").rename(tmp_path / "identity")
    (tmp_path / "p.yaml").write_text("verify: trusted/\ncert: identity")
    options = files.load(tmp_path / "p.yaml").options
    assert options == {"verify": str(pki.folder), "cert": str(tmp_path / "identity")}


def test_proxies_from_a_file(serve, load):
    forwarder = serve("proxied")
    assert load(f"proxies:\n  http: {forwarder.url}").complete("Hi").text == "proxied"


def test_a_missing_file_that_is_overridden_does_no_harm(load):
    assert load("cert: gone.pem", cert=None).model == "m"


@pytest.mark.parametrize("more", ["fallbacks: [small]", "fallbacks: small"])
def test_a_fallback_by_name(serve, load, more):
    provider = serve(Status(500), "Hi")
    assert load(more, provider.url, max_retries=0).complete("Hi").model == "small"


def test_files_and_mappings_that_name_each_other_are_read_once(tmp_path):
    (tmp_path / "a.yaml").write_text("model: a\nfallbacks: [b.yaml, a.yaml]")
    (tmp_path / "b.yaml").write_text(
        "model: b\nfallbacks: [./a.yaml, &c {driver: gemini, model: c, fallbacks: [*c]}]"
    )
    (b,) = files.load(tmp_path / "a.yaml").options["fallbacks"]
    (c,) = b.options["fallbacks"]
    assert (b.fields.model, c.fields.model, c.options["fallbacks"]) == ("b", "c", [])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("fallbacks: [gone.yaml]", "gone.yaml: cannot be read"),
        ("replicas: [a, {driver: gemini, modle: m}]", r"yaml: replicas\[1\]: unknown key 'modle'"),
        ("fallbacks: [{driver: gemini, api_key: secret}]", "api_key is not read"),
    ],
)
def test_a_fault_in_another_provider_says_where_it_is(load, more, words):
    with pytest.raises(ConfigError, match=words):
        load(more)


def test_a_provider_written_in_place_has_its_own_address_and_key(serve, load, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other")
    first, other = serve(Status(500)), serve("Hi")
    entry = f"{{base_url: '{other.url}', model: n, api_key_env: OTHER_KEY, name: west}}"
    client = load(f"headers: {{X-Team: a}}\nfallbacks: [{entry}]", first.url, max_retries=0)
    assert client.complete("Hi").model == "n"
    headers = other.requests[0].headers
    assert (headers["authorization"], "x-team" in headers) == ("Bearer other", False)


def test_every_key_of_the_third_version_is_an_option_of_the_client(monkeypatch, tmp_path):
    for variable in "EAST_KEY", "WEST_KEY", "GATEWAY_KEY", "ANTHROPIC_API_KEY":
        monkeypatch.setenv(variable, "key")
    for name in "provider-2.yaml", "provider-3.yaml":
        shutil.copy(STORED / name, tmp_path)
    with Client.from_config(tmp_path / "provider-3.yaml") as client:
        models = [row["model"] for row in client.status()]
    assert models == ["large", "large", "small", "claude-sonnet-5-5", "deepseek-chat"]
