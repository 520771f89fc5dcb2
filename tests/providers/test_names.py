"""A model's name stays a name in every path."""

import pytest

from llmretry import ConfigError
from llmretry._providers.endpoint import resolve

# Only URLs are built here, and nothing is sent.
URL = "http://127.0.0.1"
PLACES = {
    "gemini": (URL, "/v1beta/models/"),
    "azure": (f"{URL}/openai/deployments/a", "/openai/deployments/"),
    "bedrock": (URL, "/model/"),
    "vertex": (f"{URL}/v1/projects/p/locations/l", "/v1/projects/p/locations/l/publishers/"),
}


@pytest.fixture(params=PLACES)
def place(request):
    if request.param == "bedrock":
        pytest.importorskip("botocore")
    base, path = PLACES[request.param]
    return resolve(f"{request.param}:claude", None, base, "k"), URL + path


@pytest.mark.parametrize(
    "name",
    ["../../tunedModels/claude", "models/../claude", "claude/..", "..", r"..\claude", "/claude"],
)
def test_a_path_is_refused(place, name):
    with pytest.raises(ConfigError):
        place[0].with_model(name, None)


@pytest.mark.parametrize("name", ["claude?a=b", "claude#a", "%2e%2e%2fclaude", "claude\r\na: b"])
def test_other_signs_are_quoted(place, name):
    endpoint, start = place
    url = endpoint.with_model(name, None).urls[False]
    assert url.startswith(start) and not any(sign in url for sign in ("?", "#", "%2e", "\n"))


@pytest.mark.parametrize(
    ("name", "path"),
    [("tunedModels/x", "tunedModels/x"), ("models/x", "models/x"), ("team/x", "models/team/x")],
)
def test_gemini_takes_the_names_that_its_sdk_takes(name, path):
    assert resolve(name, "gemini", URL).urls[False] == f"{URL}/v1beta/{path}:generateContent"


def test_vertex_takes_a_publisher_and_refuses_another_project():
    endpoint = resolve("vertex:gemini-x", None, PLACES["vertex"][0], "k")
    for prefix in "google/", "models/", "publishers/google/models/":
        assert endpoint.with_model(f"{prefix}gemini-x", None).urls == endpoint.urls
    with pytest.raises(ConfigError, match="end base_url with"):
        endpoint.with_model("projects/q/locations/eu/publishers/google/models/gemini-x", None)
