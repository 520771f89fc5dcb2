"""Stream a model's answer from Flask: gunicorn --timeout 30 flask_app:app"""

import os

import flask

import llmretry
from llmretry.web import EventStream

# One client serves every thread and worker. A call ends before gunicorn would kill its worker.
client = llmretry.Client.from_config(
    os.environ.get("PROVIDER_FILE", "provider.yaml"), total_timeout=25
)
# A real site adds a login and a CSRF check: every request to these views costs money.
app = flask.Flask(__name__)


@app.get("/")
def page():
    return flask.send_file("page.html")


@app.post("/stream")
def stream():
    """Answer 200 at once, so that the page can show each wait and retry."""
    body = EventStream(client.stream(flask.request.form["prompt"]))
    return flask.Response(body, headers=body.headers)


@app.post("/answer")
def answer():
    """Wait for the first token, so that a failure before it gets an HTTP status."""
    try:
        body = EventStream(client.stream(flask.request.form["prompt"])).wait()
    except llmretry.LLMError as error:
        app.logger.error("No answer: %s", error)
        return {"error": error.reason}, 503 if error.transient else 502
    return flask.Response(body, headers=body.headers)
