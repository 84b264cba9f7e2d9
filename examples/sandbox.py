"""Helpers for the examples: OpenAI's client for the containers API, and plain HTTP for agentvm's extra routes.

Both use OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import os
import sys
from pathlib import Path
from typing import Any, Self

import httpx2
from openai import OpenAI

# Without OPENAI_BASE_URL, the client would send the token and the secrets to OpenAI.
if not os.environ.get("OPENAI_BASE_URL") or not os.environ.get("OPENAI_API_KEY"):
    sys.exit("set OPENAI_BASE_URL to what `agentvm serve` prints, and OPENAI_API_KEY to a token")

# The server enforces the timeouts, so the client needs none.
client = OpenAI(timeout=None)
data = Path(__file__).parent / "data"


class Sandbox:
    """A container, which is deleted at the end of a `with` block."""

    def __init__(self, container_id: str) -> None:
        self.id = container_id
        self.http = httpx2.Client(
            base_url=client.base_url.join(f"containers/{container_id}/"),
            headers={"Authorization": f"Bearer {client.api_key}"},
            timeout=None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        client.containers.delete(self.id)

    def call(self, method: str, route: str, **body: object) -> Any:
        response = self.http.request(method, route, json=body or None)
        if response.is_error:
            sys.exit(f"{method} {route}: {response.text}")
        return response.json()

    def python(self, code: str) -> Any:
        """Runs code on the container's kernel, and exits if it raises."""
        run = self.call("POST", "code", code=code)
        if run["status"] != "completed":
            sys.exit(f"the code {run['outcome']}: {run['error']}")
        return run

    def shell(self, command: str, **options: object) -> str:
        """Returns a command's output, and exits if it fails."""
        run = self.call("POST", "commands", command=command, **options)
        if run["exit_code"] != 0:
            sys.exit(f"{command}: {run['status']}, code {run['exit_code']}\n{run['stdout']}{run['stderr']}")
        return str(run["stdout"]).strip()

    def upload(self, path: Path) -> None:
        client.containers.files.create(self.id, file=path)

    def download(self, name: str) -> bytes:
        for file in client.containers.files.list(self.id):
            if file.path == f"/mnt/data/{name}":
                return client.containers.files.content.retrieve(file.id, container_id=self.id).read()
        sys.exit(f"the sandbox has no file {name}")
