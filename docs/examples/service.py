"""A site and its background tasks, on one key and one memory."""

import os

import celery
import flask

import llmretry
from llmretry.web import EventStream

client = llmretry.Client("openai:gpt-6-sol", fallbacks=["anthropic:claude-sonnet-5-5"])
app = flask.Flask(__name__)
tasks = celery.Celery(broker=os.environ["BROKER_URL"])


@app.post("/ask")  # a real site adds a login and a CSRF check: each request costs money
def ask():
    body = EventStream(client.stream(flask.request.form["prompt"]))
    return flask.Response(body, headers=body.headers)


@tasks.task
def summarize(text):
    return client.complete(f"Summarize: {text}", priority="low").text
