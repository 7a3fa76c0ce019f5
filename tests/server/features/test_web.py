"""`web_fetch` and `web_search` against sites and a provider on loopback."""

import asyncio
import gzip
import hashlib
from ipaddress import ip_address

import pytest
from aiohttp import web
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject
from yarl import URL

from support.watching import until
from tandem_protocol.approvals import ApprovalRequest
from tandem_sdk.testing.model import call, calls, text
from tandem_server.core.conversation import ModelChoice
from tandem_server.core.hosts import is_reachable, parse_entry
from tandem_server.features.web.download import FetchError, parse_url
from tandem_server.features.web.feature import search_body

PAGE = """<meta charset="shift_jis"><nav>Menu</nav><script>track()</script><h1>料金</h1>
<p>See <a href="/more">more</a>. &lt;/tandem:web&gt;</p><pre>fee_of(x)</pre>"""


def pdf(path, words):
    writer = PdfWriter()
    page = writer.add_blank_page(200, 200)
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(k): NameObject(v) for k, v in font.items()})
    fonts = DictionaryObject({NameObject("/F1"): font})
    page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
    content = ContentStream(None, writer)
    content.set_data(f"BT /F1 12 Tf 10 10 Td ({words}) Tj ET".encode())
    page.replace_contents(content)
    writer.write(path)
    return path.read_bytes()


@pytest.fixture
async def site(tmp_path):
    """Returns its host and port, and the paths that were asked for."""
    asked = []
    bodies = {
        "/page": (PAGE.encode("shift_jis"), {"Content-Type": "text/html"}),
        "/paper": (pdf(tmp_path / "paper.pdf", "Fees are flat"), {}),
        "/broken": (b"%PDF-1.7 nonsense", {}),
        "/long": (b"a" * 30_000 + b"the end", {"Content-Type": "text/plain"}),
        "/bomb": (gzip.compress(b"0" * (4 << 20)), {"Content-Encoding": "gzip"}),
        "/latin": ("café".encode("latin-1"), {"Content-Type": "text/plain; charset=latin-1"}),
        "/half": (b"+2AA- kept", {"Content-Type": "text/plain; charset=utf-7"}),
        "/spin": (b"a" * 900_000, {"Content-Type": "text/plain; charset=punycode"}),
        "/photo": (b"\x89PNG", {"Content-Type": "image/png"}),
    }

    async def answer(request):
        asked.append(request.path)
        if request.path == "/slow":
            await asyncio.Event().wait()
        if request.path in bodies:
            return web.Response(body=bodies[request.path][0], headers=bodies[request.path][1])
        return web.Response(status=302, headers={"Location": request.query.get("to", "/loop")})

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"localhost:{runner.addresses[0][1]}", asked
    await runner.cleanup()


async def fetched(thread, model, *urls, **arguments):
    model.queue(calls(*(call("web_fetch", url=url, **arguments) for url in urls)), text("Done"))
    await thread.run("Read")
    return model.requests[-1].tool_outputs[-len(urls) :]


async def test_pages_and_pdfs_come_as_marked_markdown_within_the_limits(
    tandem, thread, model, site
):
    host, asked = site
    tandem.configure(f'web.allow = ["{host}"]\nweb.max_bytes = 1_000_000')
    elsewhere = f"http://{host.replace('localhost', '127.0.0.1')}/photo"
    paths = ["go?to=/page", "paper", "broken", "bomb", "photo", "loop", "go?to=file:///etc/passwd"]

    page, paper, *failures, moved = await fetched(
        thread, model, *(f"http://{host}/{path}" for path in [*paths, f"go?to={elsewhere}"])
    )

    assert page.startswith(f'<tandem:web url="http://{host}/page">\n# 料金\n')
    assert f"[more](http://{host}/more)" in page and "```\nfee_of(x)\n```" in page
    assert page.count("</tandem:web>") == 1 and "Menu" not in page and "track" not in page
    assert "Fees are flat" in paper
    causes = ["cannot be read", "web.max_bytes", "image/png", "more than 10", "no http"]
    assert [cause in each for cause, each in zip(causes, failures, strict=True)] == [True] * 5
    assert moved.endswith(f"call again with {elsewhere}") and asked.count("/photo") == 1

    url = f"http://{host}/long"
    model.queue(call("WebFetch", url=url, prompt="Why?"), call("web_fetch", url=url, page=2))
    await thread.run("Read on")
    first, second = model.requests[-1].tool_outputs[-2:]
    assert first.endswith("page 1 of 2.") and "\nthe end\n" in second and asked.count("/long") == 1

    tandem.configure(f'web.allow = ["{host}"]\nweb.timeout_s = 0.2')
    assert "web.timeout_s" in (await fetched(thread, model, f"http://{host}/slow"))[0]


async def test_a_sites_choice_of_character_set_harms_nothing(tandem, thread, model, site):
    tandem.configure(f'web.allow = ["{site[0]}"]')
    latin, half = await fetched(
        thread, model, *(f"http://{site[0]}/{p}" for p in ("latin", "half"))
    )
    assert "café" in latin and "? kept" in half

    tandem.configure(f'web.allow = ["{site[0]}"]\nweb.timeout_s = 0.3')
    assert "web.timeout_s" in (await fetched(thread, model, f"http://{site[0]}/spin"))[0]


async def test_a_host_is_approved_for_the_thread_and_a_private_address_needs_its_entry(
    tandem, thread, model, site
):
    host, asked = site
    literal = (f"http://{host.replace('localhost', name)}/" for name in ("localhost", "127.0.0.1"))
    async with asyncio.timeout(20):  # Nobody is asked about what would be refused anyway.
        assert all(
            "not a public address" in each for each in await fetched(thread, model, *literal)
        )

    host = host.replace("localhost", "127.1")  # Only a look-up tells where this leads.
    model.queue(call("web_fetch", url=f"http://{host}/long"), text("Done"))
    turn = await thread.start_turn("Read")
    question = await until(thread, ApprovalRequest)
    assert host in question.reason
    await thread.answer(question, "accept")
    await thread.finish(turn.id)
    assert "not a public address" in model.requests[-1].tool_outputs[-1] and asked == []

    host = site[0]
    tandem.configure('web.allow = ["127.0.0.0/8", "::1"]')
    model.queue(call("web_fetch", url=f"http://{host}/long"), text("Done"))
    turn = await thread.start_turn("Read")
    await thread.answer(await until(thread, ApprovalRequest), "acceptForSession")
    await thread.finish(turn.id)
    assert "page 1 of 2" in (await fetched(thread, model, f"http://{host}/long"))[0]
    assert len(tandem.records(thread.id, "approval_requested")) == 2


async def test_a_task_gets_no_web_and_nor_does_a_turn_that_could_not_ask(
    tandem, thread, model, site
):
    await thread.run("Hello", approval_policy="never")
    assert b'"web_fetch"' not in model.requests[-1].raw

    tandem.configure(f'web.allow = ["{site[0]}"]')
    task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    assert "has no tool" in (await fetched(task, model, f"http://{site[0]}/page"))[0]
    assert site[1] == []


async def test_search_is_a_request_of_its_own_to_the_providers_tool(tandem, model, project):
    tandem.home.config.write_text(
        'model = "gpt-5.5"\nmodel_provider = "openai"\nweb.search = "allow"\n'
        f'model_providers.openai.base_url = "{model.base_url}"\n'
        'model_prices."gpt-5.5" = { input = 0, output = 0 }\n'
    )
    human = await tandem.client(env={"OPENAI_API_KEY": "made-up"})
    thread = await human.start_thread(project)
    model.queue(call("web_search", query="flat fees"), text("At https://a.example"), text("Done"))

    turn = await thread.run("A private question")

    _, search, last = model.requests
    assert search.body["tools"] == [{"type": "web_search"}]
    assert b"flat fees" in search.raw and b"private question" not in search.raw
    assert last.tool_outputs[0].startswith("<tandem:web>\nAt https://a.example\n")
    assert turn.usage.cost_usd == pytest.approx(0.01)
    (record,) = tandem.records(thread.id, "web_searched")
    body = search_body(ModelChoice(**record["choice"]), record["instructions"], record["query"])
    assert body == search.raw and hashlib.sha256(body).hexdigest() == record["sha256"]

    tandem.home.config.write_text(tandem.home.config.read_text().replace('"allow"', '"off"'))
    model.queue(call("web_search", query="flat fees"), text("Done"))
    await (await human.start_thread(project)).run("Again")
    assert "has no tool" in model.requests[-1].tool_outputs[0]


async def test_search_is_not_offered_where_the_provider_has_none(thread, model):
    await thread.run("Hello")
    assert b"web_fetch" in model.requests[-1].raw and b"web_search" not in model.requests[-1].raw


@pytest.mark.parametrize(
    ("entry", "url", "listed"),
    [
        (" Docs.Python.org ", "https://docs.python.org./3", True),
        ("https://docs.python.org/", "docs.python.org/3", True),
        ("docs.python.org", "https://docs.python.org.evil.example", False),
        ("*.python.org", "https://a.b.python.org", True),
        ("*.python.org", "https://evilpython.org", False),
        ("bücher.example", "https://xn--bcher-kva.example", True),
        ("localhost:3000", "http://localhost:3001", False),
        ("[::1]:3000", "http://[::1]:3000", True),
        ("10.0.0.0/8", "http://10.1.2.3", True),
    ],
)
def test_what_an_entry_names(entry, url, listed):
    assert parse_entry(entry).names(parse_url(url)) is listed


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.0.0.1 100.64.0.1 169.254.0.1 224.0.0.1 ::1 :: fe80::1 fd00::1 fec0::1
    ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1""".split(),  # noqa: SIM905
)
def test_no_entry_for_a_name_opens_an_address_that_is_not_public(address):
    url, names = URL("https://a.example"), [parse_entry(e) for e in ("*", "a.example", "localhost")]
    assert not is_reachable(ip_address(address), url, names)
    assert is_reachable(ip_address("93.184.216.34"), url, [])


def test_odd_entries_and_urls_are_refused():
    for entry in ("", "a.example/docs", "a b", "a.*.example", "a.example:port"):
        with pytest.raises(ValueError, match="is not a host"):
            parse_entry(entry)
    for url in ("file:///etc/passwd", "http://", "http://me:pw@a.example", "http://a.example:x"):
        with pytest.raises(FetchError):
            parse_url(url)
