"""A whole session of OpenAI's client, which finds the server through its usual environment variables."""

import base64
from typing import Any

import openai
from openai.types.responses import ResponseCodeInterpreterToolCall

# Strict validation fails on any answer that does not fit the client's own types.
client = openai.OpenAI(timeout=None, _strict_response_validation=True)


def run(container: str, code: str) -> ResponseCodeInterpreterToolCall:
    return client.post(f"/containers/{container}/code", body={"code": code}, cast_to=ResponseCodeInterpreterToolCall)


def extra(call: ResponseCodeInterpreterToolCall, name: str) -> Any:
    return call.to_dict()[name]


box = client.containers.create(
    name="python",
    memory_limit="1g",
    expires_after={"anchor": "last_active_at", "minutes": 90},
    network_policy={"type": "disabled"},
)
assert client.containers.retrieve(box.id).status == "running"
assert [each.id for each in client.containers.list(name="python")] == [box.id]

upload = client.containers.files.create(box.id, file=("año 1.csv", b"n\n20\n22\n"))
assert (upload.path, upload.bytes, upload.source) == ("/mnt/data/año 1.csv", 8, "user"), upload
again = client.containers.files.retrieve(upload.id, container_id=box.id)
assert again.to_dict() == upload.to_dict(), (again, upload)

call = run(box.id, "total = sum(map(int, open('año 1.csv').read().split()[1:])); print('read'); total")
assert (call.status, extra(call, "stdout"), extra(call, "result")) == ("completed", "read\n", "42"), call
call = run(box.id, "total / 0")
assert (call.status, extra(call, "error")["name"]) == ("failed", "ZeroDivisionError"), call

call = run(box.id, "import matplotlib.pyplot as plt; plt.bar(['n'], [total]); plt.savefig('chart.png'); plt.show()")
(url,) = [output.url for output in call.outputs or [] if output.type == "image"]
assert base64.b64decode(url.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
(made,) = extra(call, "files")
assert client.containers.files.content.retrieve(made["id"], container_id=box.id).read().startswith(b"\x89PNG")
assert [each.id for each in client.containers.files.list(box.id, limit=1, order="asc")] == [upload.id, made["id"]]

try:
    client.containers.files.create(box.id, file_id="file-1")
except openai.BadRequestError as error:
    assert error.param == "file_id", error
else:
    raise AssertionError("a file's ID was accepted")

client.containers.files.delete(upload.id, container_id=box.id)
assert [each.source for each in client.containers.files.list(box.id)] == ["assistant"]
client.containers.delete(box.id)
assert not list(client.containers.list())
print("done")
