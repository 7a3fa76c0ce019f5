"""Models, MCP servers and the hub, behind a real proxy and a certificate from a private CA."""

import asyncio
import base64
import ssl
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.extending import tool_names
from support.hub.fixtures import bridge, hub, planner  # noqa: F401
from tandem_protocol.network import BadProxy, route_to

LOGIN = b"Basic " + base64.b64encode(b"me:p@ssword")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A folder with a CA's certificate, and one that it signed for `*.corp.invalid`."""
    folder = tmp_path_factory.mktemp("ca")
    (folder / "names").write_text("subjectAltName=DNS:*.corp.invalid")
    new = "req -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    signer = "-CA ca.pem -CAkey ca.key -set_serial 1"
    for line in (
        f"{new} -x509 -subj /CN=CA -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=corp -keyout leaf.key -out leaf.csr",
        f"x509 -req -in leaf.csr {signer} -extfile names -out leaf.pem",
    ):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    return folder


async def pump(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
    writer.close()


class Proxy:
    """Tunnels `NAME.corp.invalid:443` to a TLS server on loopback, in front of a plain one."""

    def __init__(self, authority):
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(authority / "leaf.pem", authority / "leaf.key")
        self.ports, self.tunnelled, self.servers = {}, set(), []

    async def listen(self, handle, **options):
        self.servers.append(await asyncio.start_server(handle, "127.0.0.1", 0, **options))
        return self.servers[-1].sockets[0].getsockname()[1]

    async def publish(self, name, url):
        async def forward(reader, writer):
            await self.join(reader, writer, urlsplit(url).port)

        self.ports[f"{name}.corp.invalid:443"] = await self.listen(forward, ssl=self.tls)
        return f"https://{name}.corp.invalid"

    async def tunnel(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if LOGIN not in head:
            writer.write(b"HTTP/1.1 407 Login needed\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        self.tunnelled.add(target := head.split()[1].decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await self.join(reader, writer, self.ports[target])

    @staticmethod
    async def join(reader, writer, port):
        theirs, to_them = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, to_them), pump(theirs, writer))


@pytest.fixture
async def proxy(authority):
    proxy = Proxy(authority)
    proxy.env = {
        "https_proxy": f"http://me:p%40ssword@127.0.0.1:{await proxy.listen(proxy.tunnel)}",
        "all_proxy": "socks5://127.0.0.1:1",
        "no_proxy": "other.invalid",
    }
    proxy.trusting = proxy.env | {"NODE_EXTRA_CA_CERTS": str(authority / "ca.pem")}
    yield proxy
    for server in proxy.servers:
        server.close()


@pytest.fixture
async def mcp_url():
    async def handle(request):
        if "id" not in (message := await request.json()):
            return web.Response(status=202)
        about = {"capabilities": {}, "serverInfo": {"name": "remote", "version": "1"}}
        result = {"protocolVersion": "2025-06-18", **about}
        if message["method"] == "tools/list":
            result = {"tools": [{"name": "echo"}]}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    app = web.Application()
    app.router.add_post("/", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/"))


async def test_a_turn_follows_its_senders_proxy_and_certificates(
    tandem, human, model, project, proxy, mcp_url
):
    servers = {"far": await proxy.publish("mcp", mcp_url), "near": mcp_url}
    tandem.configure(
        "".join(f'[mcp_servers.{n}]\nurl = "{url}"\nenabled = true\n' for n, url in servers.items())
    )
    config, far = tandem.home.config, await proxy.publish("model", model.origin)
    config.write_text(config.read_text().replace(model.origin, far))

    async def run(env):
        return await (await (await tandem.client(env=env)).start_thread(project)).run("Hello")

    doubting = await run(proxy.env)
    assert "failed the TLS handshake" in doubting.error.message and model.requests == []
    assert "'far' is left out" in doubting.warnings[0] and "CERTIFICATE" in doubting.warnings[0]

    assert (await run(proxy.trusting)).status == "completed"
    assert {"mcp__far__echo", "mcp__near__echo"} <= set(tool_names(model.requests[0]))
    assert proxy.tunnelled == {"model.corp.invalid:443", "mcp.corp.invalid:443"}


@pytest.mark.executed
async def test_a_daemon_keeps_trusting_the_certificates_that_it_was_started_with(
    tandem, model, project, proxy, authority
):
    await tandem.client(env={"SSL_CERT_FILE": str(authority / "ca.pem")})
    config, far = tandem.home.config, await proxy.publish("model", model.origin)
    config.write_text(config.read_text().replace(model.origin, far))

    thread = await (await tandem.client(env=proxy.env)).start_thread(project)

    assert (await thread.run("Hello")).status == "completed"


async def test_the_bridge_follows_them_too(tandem, bridge, hub, planner, proxy):  # noqa: F811
    flags = ("--allow-all", "--hub", await proxy.publish("hub", hub.url))
    wrong = {"https_proxy": proxy.env["https_proxy"].replace("word", "wrong")}
    untrusted = await tandem.cli(*bridge.arguments, *flags, env=proxy.env)
    refused = await tandem.cli(*bridge.arguments, *flags, env=proxy.env | wrong)
    assert "set SSL_CERT_FILE" in untrusted.stderr
    assert "407" in refused.stderr and "sswrong" not in refused.stderr

    await bridge.start(*flags, env=proxy.trusting)

    assert await planner.ask("tandem", "hello") == ("replied", "ok")
    assert proxy.tunnelled == {"hub.corp.invalid:443"}


@pytest.mark.parametrize(
    ("url", "no_proxy", "direct"),
    [
        ("https://a.corp.invalid", "*.CORP.invalid", True),
        ("https://acorp.invalid", "corp.invalid", False),
        ("https://corp.invalid:8443", "x corp.invalid:8443", True),
        ("https://corp.invalid", "corp.invalid:8443", False),
        ("https://192.0.2.7", "192.0.2.0/24", True),
        ("https://192.0.2.7", "192.0.2.8,2001:db8::/32", False),
        ("https://[2001:db8::1]:8443", "[2001:db8::1]", True),
        ("https://app.localhost", "", True),
    ],
)
def test_no_proxy_takes_names_ports_and_ranges(url, no_proxy, direct):
    route = route_to(url, {"ALL_PROXY": "proxy.invalid", "NO_PROXY": no_proxy})
    assert route.proxy == (None if direct else "http://proxy.invalid")


def test_a_socks_proxy_is_named_only_where_it_would_serve():
    env = {"all_proxy": "socks5://me:secret@proxy.invalid"}
    assert route_to("http://127.0.0.1:1", env).proxy is None
    with pytest.raises(BadProxy, match=r"^all_proxy must be (?!.*secret)"):
        route_to("https://corp.invalid", env)
