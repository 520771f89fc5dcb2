"""Stream a model's answer from Django: gunicorn --timeout 30 django_app:app"""

import logging
import os
from pathlib import Path

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from django.views.decorators.http import require_POST

import llmretry
from llmretry.web import EventStream

# One client serves every thread and worker. A call ends before gunicorn would kill its worker.
client = llmretry.Client.from_config(
    os.environ.get("PROVIDER_FILE", "provider.yaml"), total_timeout=25
)
log = logging.getLogger(__name__)


def page(request):
    return FileResponse(Path(__file__).with_name("page.html").open("rb"))


@require_POST
def stream(request):
    """Answer 200 at once, so that the page can show each wait and retry."""
    body = EventStream(client.stream(request.POST["prompt"]))
    return StreamingHttpResponse(body, headers=body.headers)


@require_POST
def answer(request):
    """Wait for the first token, so that a failure before it gets an HTTP status."""
    try:
        body = EventStream(client.stream(request.POST["prompt"])).wait()
    except llmretry.LLMError as error:
        log.error("No answer: %s", error)
        return JsonResponse({"error": error.reason}, status=503 if error.transient else 502)
    return StreamingHttpResponse(body, headers=body.headers)


urlpatterns = [path("", page), path("stream", stream), path("answer", answer)]

# A real site adds its login and CSRF middleware: every request to these views costs money.
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1", "localhost"])
app = get_wsgi_application()
