"""Times one read directly, through toolgate and through ContextForge. Its argument is the toolgate command.

All three get the same client, the same server and the same transport. They take turns in blocks, so that a change in
the machine's load falls on each. Each gateway checks a bearer token and has its default SQLite store.
"""

import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

ROUNDS = 10
CALLS_IN_A_BLOCK = 100
SPACED_CALLS = 50
PAUSE = 0.06
POLICY = "[mcp.echo]\nurl = '{url}'\ntools.echo.side_effects = []\n[[rule]]\nside_effects = []\nverdict = 'allow'\n"


class Client:
    def __init__(self, port: int, path: str, token: str) -> None:
        self.connection = HTTPConnection("127.0.0.1", port)
        self.path = path
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        self.tool = ""

    def post(self, path: str, message: dict[str, Any]) -> Any:
        self.connection.request("POST", path, json.dumps(message).encode(), self.headers)
        response = self.connection.getresponse()
        body = response.read()
        assert response.status < 300, (response.status, body)
        if session := response.getheader("Mcp-Session-Id"):
            self.headers["Mcp-Session-Id"] = session
        return json.loads(body or "null")

    def ask(self, method: str, params: dict[str, Any]) -> Any:
        return self.post(self.path, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})["result"]

    def open(self) -> "Client":
        me = {"name": "bench", "version": "0"}
        self.ask("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": me})
        self.headers["Mcp-Protocol-Version"] = "2025-11-25"
        self.post(self.path, {"jsonrpc": "2.0", "method": "notifications/initialized"})
        self.tool = self.ask("tools/list", {})["tools"][0]["name"]
        return self

    def reconnect(self) -> None:
        """A server may have closed the socket while the others had their turn."""
        self.connection.close()
        self.read()

    def read(self) -> float:
        """The time of one call, in microseconds."""
        text = secrets.token_hex(4)
        started = time.perf_counter()
        result = self.ask("tools/call", {"name": self.tool, "arguments": {"text": text}})
        took = time.perf_counter() - started
        assert result["content"][0]["text"] == text, result
        return took * 1e6


def start(stack: ExitStack, command: list[str], **options: Any) -> "subprocess.Popen[str]":
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.terminate)
    return process


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_for(process: "subprocess.Popen[str]", port: int) -> None:
    while process.poll() is None:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.2)
    raise RuntimeError(f"{process.args!r} did not start")


def toolgate(stack: ExitStack, folder: Path, program: str, url: str) -> Client:
    (folder / "toolgate.toml").write_text(POLICY.format(url=url))
    port = free_port()
    wait_for(start(stack, [program, "mcp", "proxy", "--listen", str(port)], cwd=folder, env={}), port)
    add = [program, "tokens", "add", "bench", "--role", "check", "--json"]
    token = json.loads(subprocess.check_output(add, cwd=folder, env={}))["token"]
    return Client(port, "/mcp", token).open()


def contextforge(stack: ExitStack, folder: Path, url: str) -> Client:
    password = f"Aa1!{secrets.token_urlsafe(24)}"
    env = {
        "PATH": os.environ["PATH"],
        "DATABASE_URL": f"sqlite:///{folder}/contextforge.db",
        "JWT_SECRET_KEY": secrets.token_urlsafe(48),
        "AUTH_ENCRYPTION_SECRET": secrets.token_urlsafe(48),
        "BASIC_AUTH_PASSWORD": password,
        "PLATFORM_ADMIN_PASSWORD": password,
        "DEFAULT_USER_PASSWORD": password,
        # The server is on loopback, and the calls come faster than its default limit.
        "SSRF_ALLOW_LOCALHOST": "true",
        "RATE_LIMITING_ENABLED": "false",
        "TOOL_RATE_LIMIT": "1000000",
    }
    port = free_port()
    serve = [sys.executable, "-m", "uvicorn", "mcpgateway.main:app", "--host", "127.0.0.1", "--port", str(port)]
    log = stack.enter_context((folder / "contextforge.log").open("w+"))
    try:
        wait_for(start(stack, [*serve, "--log-level", "error"], cwd=folder, env=env, stdout=log, stderr=log), port)
    except RuntimeError:
        print(Path(log.name).read_text(), file=sys.stderr)
        raise
    make_token = [sys.executable, "-m", "mcpgateway.utils.create_jwt_token", "--username", "admin@example.com", "--admin"]
    token = subprocess.check_output(make_token, cwd=folder, env=env, text=True, stderr=subprocess.DEVNULL).split()[-1]
    client = Client(port, "/mcp/", token)
    client.post("/gateways", {"name": "echo", "url": url, "transport": "STREAMABLEHTTP"})
    return client.open()


def report(title: str, times: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    added = {name: median - medians["direct"] for name, median in medians.items()}
    print(f"| {title} | median, µs | added, µs |\n|---|---|---|")
    for name in times:
        print(f"| {name} | {medians[name]:.0f} | {added[name]:.0f} |")
    print(f"\nContextForge adds {added['ContextForge'] / added['toolgate']:.0f} times as much.\n")


def main(program: str) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        echo = start(stack, [sys.executable, str(Path(__file__).with_name("echo.py"))], stdout=subprocess.PIPE)
        assert echo.stdout
        port = int(echo.stdout.readline())
        url = f"http://127.0.0.1:{port}/mcp"
        clients = {
            "direct": Client(port, "/mcp", "none").open(),
            "toolgate": toolgate(stack, folder, program, url),
            "ContextForge": contextforge(stack, folder, url),
        }
        in_a_row: dict[str, list[float]] = {name: [] for name in clients}
        spaced: dict[str, list[float]] = {name: [] for name in clients}
        for warm_up in [True] + [False] * ROUNDS:
            for name, client in clients.items():
                client.reconnect()
                block = [client.read() for _ in range(CALLS_IN_A_BLOCK)]
                if warm_up:
                    continue
                in_a_row[name] += block
                for _ in range(SPACED_CALLS // ROUNDS):
                    time.sleep(PAUSE)
                    spaced[name].append(client.read())
        report(f"{ROUNDS * CALLS_IN_A_BLOCK} reads in a row", in_a_row)
        report(f"{SPACED_CALLS} reads after a pause", spaced)
        print(f"The load average is {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")


main(os.path.abspath(sys.argv[1]))
