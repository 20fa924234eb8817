"""Front ends of a test's own beside a running swarm, and plain HTTP calls to any front end."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from swarm.client.client import Client
from swarm.settings import ApiSettings
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from swarm.web.api.deployment import Deployment
from swarm.web.api.front_end import FrontEnd
from swarm.web.server import HttpServer, bind
from tests.support.training_swarm import DEADLINE


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)


class Api(NamedTuple):
    url: str
    token: str

    @classmethod
    def of(cls, listening):
        return cls(listening["http"], listening["http_token"])

    @property
    def client(self):
        return openai.OpenAI(base_url=self.url + "/v1", api_key=self.token, max_retries=0)

    def call(self, path, body=None, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=DEADLINE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.read().decode(), response.headers)

    def metric(self, name, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.call("/metrics").text) for each in family.samples
        ]
        (value,) = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return value


@contextmanager
def front_end_for(serving, folder=None, **options):
    """`folder` has the served weights too, and may have other files beside them."""
    settings = ApiSettings(**options)
    files = ModelFiles(str(folder or serving.name))
    client = Client(serving.invite)
    device = torch.device("cpu")
    deployment = Deployment(files, served_config(files), client.spec.served, settings, device, lambda: client)
    front_end = FrontEnd([deployment], settings)
    server = HttpServer(None, lambda: "token")
    front_end.attach(server, lambda: "token")
    deployment.wait_until_loaded()
    listener = bind("127.0.0.1", 0)
    server.start([(listener, None)])
    try:
        yield Api(f"http://127.0.0.1:{listener.getsockname()[1]}", "token")
    finally:
        server.close()
        front_end.close()
