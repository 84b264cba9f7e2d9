"""Keeps a Jupyter kernel inside a sandbox, and runs code on it for the toolbox.

It inherits a listening socket. Each connection has one request and one reply, in JSON; kernel.go has their fields.
"""

from __future__ import annotations

import base64
import contextlib
import importlib.util
import json
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

LISTENER = 3
CLOCK_REALTIME_COARSE = 5
POLL_SECONDS = 0.1
COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# This exists while there are variables whose loss has not been told.
USED = Path("used")

# A clone has secrets of its own, and must not draw the same random numbers as the template's other clones.
CATCH_UP = """
import os, sys
for name in gone: os.environ.pop(name, None)
os.environ.update(changed)
for name in ("random", "numpy.random") if reseed else ():
    if name in sys.modules: sys.modules[name].seed()
"""


def utf8(text: object) -> bytes:
    return str(text).encode(errors="replace")


class Result:
    """What one run has given so far, within the request's bounds."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.streams = {"stdout": bytearray(), "stderr": bytearray()}
        self.value = ""
        self.images: list[str] = []
        self.exception: dict[str, Any] | None = None
        self.truncated = False
        # Why the code was told to stop, if it was.
        self.stopped = ""

    def cut(self, text: object, room: int) -> str:
        data = utf8(text)
        self.truncated |= len(data) > room
        return data[:room].decode(errors="ignore")

    def write(self, name: str, text: object) -> None:
        stream = self.streams.get(name, self.streams["stdout"])
        stream += utf8(self.cut(text, self.request["MaxOutput"] - len(stream)))

    def add_image(self, encoded: str) -> None:
        try:
            encoded = base64.b64encode(base64.b64decode(encoded)).decode()
        except (TypeError, ValueError):
            self.truncated = True
            return
        size = (len(encoded) + sum(map(len, self.images))) // 4 * 3
        if len(self.images) < self.request["MaxImages"] and size <= self.request["MaxImageBytes"]:
            self.images.append(encoded)
        else:
            self.truncated = True

    def fail(self, name: object, value: object, traceback: list[str]) -> None:
        room = self.request["MaxOutput"]
        self.exception = {"Name": self.cut(name, 256), "Value": self.cut(value, room), "Traceback": []}
        for entry in traceback:
            kept = self.cut(COLOURS.sub("", str(entry)), room)
            room -= len(utf8(kept))
            if kept:
                self.exception["Traceback"].append(kept)

    def take(self, kind: str, content: dict[str, Any]) -> None:
        data = content.get("data", {})
        if kind == "stream":
            self.write(content["name"], content["text"])
        elif kind == "error":
            self.fail(content["ename"], content["evalue"], content["traceback"])
        elif "image/png" in data:
            self.add_image(data["image/png"])
        elif kind == "display_data" and "text/plain" in data:
            self.write("stdout", f"{data['text/plain']}\n")
        if kind == "execute_result":
            self.value = self.cut(data.get("text/plain", ""), self.request["MaxOutput"])

    def reply(self) -> dict[str, Any]:
        if self.stopped == "timed_out" and not self.exception:
            self.fail("KeyboardInterrupt", "", [])
        return {
            "Outcome": (self.stopped or "failed") if self.exception else "completed",
            "Stdout": base64.b64encode(self.streams["stdout"]).decode(),
            "Stderr": base64.b64encode(self.streams["stderr"]).decode(),
            "Value": self.value,
            "Images": self.images,
            "Exception": self.exception,
            "Truncated": self.truncated,
        }


class Kernel:
    """One ipykernel, on Unix sockets, which a clone keeps."""

    def __init__(self, request: dict[str, Any], env: dict[str, str]) -> None:
        from jupyter_client.manager import KernelManager  # The image may lack it.

        self.env, self.origin = env, request["Origin"]
        # The ID of a run that is past its timeout and has not stopped, as in a long call into C.
        self.overdue = ""
        here = os.getcwd()
        self.manager = KernelManager(transport="ipc", ip=f"{here}/ipc", connection_file=f"{here}/kernel.json")
        self.manager.start_kernel(
            cwd=sys.argv[1],
            env={**env, "MPLBACKEND": "module://matplotlib_inline.backend_inline"},
            extra_arguments=["--HistoryManager.enabled=False"],
        )
        self.client = self.manager.client()
        # A heartbeat would keep the sandbox from idling.
        self.client.start_channels(stdin=False, hb=False, control=False)
        self.client.wait_for_ready()

    def stop(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def settle(self, seconds: float) -> bool:
        """Waits for an overdue run, and returns whether the kernel is free."""
        deadline = time.monotonic() + seconds
        while self.overdue and time.monotonic() < deadline and self.manager.is_alive():
            with contextlib.suppress(queue.Empty):
                message = self.client.iopub_channel.get_msg(timeout=POLL_SECONDS)
                if message["parent_header"].get("msg_id") == self.overdue and message["content"].get("execution_state") == "idle":
                    self.overdue = ""
        return not self.overdue and self.manager.is_alive()

    def catch_up(self, origin: str, env: dict[str, str]) -> None:
        names = {
            "gone": [name for name in self.env if name not in env],
            "changed": {name: value for name, value in env.items() if self.env.get(name) != value},
            "reseed": origin != self.origin,
        }
        if any(names.values()):
            code = f"__import__('builtins').exec({CATCH_UP!r}, {names!r})"
            self.client.execute(code, silent=True, stop_on_error=False)
        self.env, self.origin = env, origin

    def run(self, request: dict[str, Any], result: Result, interrupt: threading.Event) -> bool:
        """Returns whether the kernel is still of use."""
        sent = self.client.execute(request["Code"], allow_stdin=False, stop_on_error=False)
        timeout, grace = request["TimeoutSeconds"] or float("inf"), request["GraceSeconds"]
        deadline = signal_at = time.monotonic() + timeout + grace
        started = False
        while True:
            try:
                message = self.client.iopub_channel.get_msg(timeout=POLL_SECONDS)
            except queue.Empty:
                if not self.manager.is_alive():
                    result.fail("KernelDied", "the kernel died: it may have run out of memory", [])
                    return False
            else:
                kind, content = message["msg_type"], message["content"]
                if message["parent_header"].get("msg_id") != sent:
                    pass
                elif kind == "execute_input":
                    started = True
                    deadline = signal_at = time.monotonic() + timeout
                elif kind == "status" and content["execution_state"] == "idle":
                    self.take_reply(sent, result)
                    return True
                else:
                    result.take(kind, content)
            now = time.monotonic()
            if now > deadline + grace:
                result.fail("KeyboardInterrupt", "the code has not stopped yet; the next run waits for it", [])
                self.overdue = sent
                return True
            if now >= signal_at:
                result.stopped, signal_at = "timed_out", now + grace / 3
                self.manager.signal_kernel(signal.SIGINT)
            elif started and interrupt.is_set():  # The kernel ignores a signal that comes before the code.
                interrupt.clear()
                result.stopped = result.stopped or "interrupted"
                self.manager.signal_kernel(signal.SIGINT)

    def take_reply(self, sent: str, result: Result) -> None:
        """Finds an error that was not published. An interrupt that falls just outside the code leaves no reply."""
        try:
            while (reply := self.client.shell_channel.get_msg(timeout=1))["parent_header"].get("msg_id") != sent:
                pass
        except queue.Empty:
            if result.stopped and not result.exception:
                result.fail("KeyboardInterrupt", "", [])
            return
        content = reply["content"]
        if content["status"] != "ok" and not result.exception:
            result.fail(content.get("ename", "Error"), content.get("evalue", ""), content.get("traceback", []))


class Bridge:
    """Runs requests in turn. Only interrupts are answered at once."""

    def __init__(self) -> None:
        self.kernel: Kernel | None = None
        self.waiting: queue.Queue[tuple[socket.socket, dict[str, Any]]] = queue.Queue()
        self.interrupt = threading.Event()

    def listen(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            try:
                with connection.makefile("rb") as reader:
                    request = json.loads(reader.readline())
            except (OSError, ValueError):
                connection.close()
                continue
            if request["Op"] == "interrupt":
                if self.waiting.unfinished_tasks:
                    self.interrupt.set()
                answer(connection, {})
            else:
                self.waiting.put((connection, request))

    def work(self) -> None:
        while True:
            connection, request = self.waiting.get()
            reply = {} if has_hung_up(connection) else self.run(request)
            self.waiting.task_done()
            self.interrupt.clear()
            answer(connection, reply)

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        env = dict(pair.partition("=")[::2] for pair in request["Env"])
        if self.kernel and not self.kernel.settle(max(request["TimeoutSeconds"], request["GraceSeconds"])):
            self.kernel.stop()
            self.kernel = None
        restarted = self.kernel is None and USED.exists()
        if self.kernel is None:
            importlib.invalidate_caches()  # The user may have installed them since.
            for module in ("ipykernel", "jupyter_client"):
                if importlib.util.find_spec(module) is None:
                    return {"Failure": {"Kind": "no_kernel", "Message": f"its Python has no {module}"}}
            USED.unlink(missing_ok=True)
            self.kernel = Kernel(request, env)
            USED.touch()
        self.kernel.catch_up(request["Origin"], env)
        result, began = Result(request), time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        if not self.kernel.run(request, result, self.interrupt):
            self.kernel.stop()
            self.kernel, restarted = None, True
            USED.unlink(missing_ok=True)
        return {**result.reply(), "Restarted": restarted, "Began": began}


def has_hung_up(connection: socket.socket) -> bool:
    try:
        return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except OSError:
        return True


def answer(connection: socket.socket, reply: dict[str, Any]) -> None:
    with connection, contextlib.suppress(OSError):  # The server may have gone.
        connection.sendall(json.dumps(reply).encode())


def main() -> None:
    listener = socket.socket(fileno=LISTENER)
    listener.setblocking(True)
    listener.set_inheritable(False)
    bridge = Bridge()
    threading.Thread(target=bridge.listen, args=(listener,), daemon=True).start()
    bridge.work()


if __name__ == "__main__":
    main()
