import socket
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError

from tandem_protocol.home import Home
from tandem_server.core.config import Config
from tandem_server.core.errors import ConfigError
from tandem_server.models.catalog import Catalog, MissingKey, discover, key_variables, resolve
from tandem_server.models.endpoint import build_endpoint
from tandem_server.models.providers import load_provider


@pytest.fixture
def env():
    """Points detection at a port of ours on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        yield dict.fromkeys(("OLLAMA_HOST", "LLAMACPP_HOST", "LMSTUDIO_HOST"), address)


@pytest.fixture
async def serve(request):
    """Starts a server that answers by path, and returns its address. Asked paths go in `asked`."""
    # Answers are remembered by URL, and a later test may get the same port.
    prefix = f"/{id(request)}-{abs(hash(request.node.nodeid))}"

    async def start(answers):
        async def answer(http):
            path = http.path.removeprefix(prefix)
            start.asked.append(path)
            if http.method == "POST":
                path += f" {(await http.json())['model']}"
            return web.json_response(answers.get(path), status=200 if path in answers else 404)

        server = await stack.enter_async_context(RawTestServer(answer))
        return f"127.0.0.1:{server.port}{prefix}"

    start.asked = []
    async with AsyncExitStack() as stack:
        yield start


def listing(*names):
    return {"/v1/models": {"data": [{"id": name} for name in names]}}


def trained(size):
    return {"general.architecture": "llama", "llama.context_length": size}


def custom(model="m", **settings):
    providers = {"mine": {"base_url": "http://model.invalid/v1", **settings}}
    return Config(model=model, model_provider="mine", model_providers=providers)


ALL_KEYS = ["OPENAI", "ANTHROPIC", "OPENROUTER", "GEMINI", "DEEPSEEK"]
ALL_KEYS += ["MISTRAL", "GROQ", "XAI", "MOONSHOT"]


@pytest.mark.parametrize(
    ("keys", "model", "provider"),
    [
        *(([name], None, name.lower()) for name in ALL_KEYS),
        (ALL_KEYS, None, "openai"),
        (ALL_KEYS, "claude-opus-5-6", "anthropic"),
        (ALL_KEYS, "anthropic/claude-opus-4.8", "openrouter"),
        (ALL_KEYS, "deepseek-flash", "deepseek"),
        (ALL_KEYS, "grok-4.7", "xai"),
        (ALL_KEYS, "devstral-latest", "mistral"),
        (["GROQ"], "openai/gpt-oss-120b", "groq"),
        (["GEMINI"], "a-new-name", "gemini"),
    ],
)
async def test_a_key_and_the_models_name_choose_the_provider(env, keys, model, provider):
    env |= {f"{name}_API_KEY": f" key-of-{name.lower()}\n" for name in keys}

    target = await resolve(Config(model=model), env)

    assert target.choice.provider == provider
    assert target.choice.model == model or (target.choice.model and not model)
    assert target.endpoint.headers["Authorization"] == f"Bearer key-of-{provider}"
    assert "key-of" not in repr(target)


async def test_a_model_of_a_provider_without_a_key_names_that_key(env):
    env |= {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": " "}

    with pytest.raises(MissingKey, match="ANTHROPIC_API_KEY"):
        await resolve(Config(model="claude-opus-5-6"), env)


async def test_with_nothing_found_the_error_says_what_to_do(env, serve):
    env["LLAMACPP_HOST"] = await serve({"/v1/models": ["some other program"]})

    with pytest.raises(ConfigError, match=r"(?s)OPENAI_API_KEY.*Ollama.*config\.toml.*tandem demo"):
        await resolve(Config(), env)
    assert await discover(Config(), env) == []


async def test_ollama_gives_a_model_that_calls_tools_and_a_warning(env, serve):
    env["OLLAMA_HOST"] = await serve(
        listing("nomic-embed-text:latest", "plain:1b", "idle:7b", "coder:latest")
        | {"/api/show plain:1b": {"capabilities": ["completion"], "model_info": trained(8192)}}
        | {"/api/show coder:latest": {"capabilities": ["completion", "tools"]}}
        | {"/api/ps": {"models": [{"name": "coder:latest", "context_length": 4096}]}}
    )

    target = await resolve(Config(), env)
    asked = len(serve.asked)
    named = await resolve(Config(model="coder"), env | {"OPENAI_API_KEY": "k"})
    plain = await resolve(Config(model="plain:1b", model_provider="ollama"), env)

    assert (target.choice.model, target.context_window) == ("coder:latest", 32768)
    assert target.choice.options["text_only"] and target.notes == ()
    assert (named.choice.provider, named.context_window) == ("ollama", 32768)
    assert "cannot call tools" in plain.notes[0] and "8192" in plain.notes[1]
    assert plain.context_window == 8192
    assert len(serve.asked) == asked


async def test_an_empty_ollama_is_passed_over_or_explained(env, serve):
    env["OLLAMA_HOST"] = await serve({"/v1/models": {"data": None}})
    with pytest.raises(ConfigError, match="ollama pull"):
        await resolve(Config(), env)

    props = {"default_generation_settings": {"n_ctx": 32768}}
    env["LLAMACPP_HOST"] = await serve(listing("smol") | {"/props": props})
    target = await resolve(Config(), env)

    assert (target.choice.provider, target.context_window, target.notes) == ("llamacpp", 32768, ())


async def test_lm_studio_gives_its_loaded_model_and_the_config_its_window(env, serve):
    loaded = {"id": "b", "state": "loaded", "loaded_context_length": 20_000}
    env["LMSTUDIO_HOST"] = await serve(listing("a", "b") | {"/api/v0/models": {"data": [loaded]}})

    target = await resolve(Config(), env)

    assert (target.choice.model, target.context_window) == ("b", 20_000)
    assert (await resolve(Config(model_context_window=9000), env)).context_window == 9000
    assert "has not loaded a" in (await resolve(Config(model="a"), env)).notes[0]


async def test_discovery_lists_what_is_usable_and_why(env, serve, scripted):
    env |= {"DEEPSEEK_API_KEY": "k", "LMSTUDIO_HOST": await serve(listing("a", "b"))}
    config = custom(base_url=scripted.base_url)

    found = await discover(config, env)

    assert [(each.provider, each.models) for each in found] == [
        ("mine", ("m", "scripted")),
        ("deepseek", ("deepseek-v4-pro", "deepseek-flash")),
        ("lmstudio", ("a", "b")),
    ]
    assert [each.source.split()[0] for each in found] == ["in", "DEEPSEEK_API_KEY", "running"]


async def test_a_custom_provider_needs_a_model_only_if_it_has_several(serve):
    one, two = [f"http://{await serve(listing(*names))}/v1" for names in ("a", "ab")]

    assert (await resolve(custom(None, base_url=one), {})).choice.model == "a"
    with pytest.raises(ConfigError, match="'a', 'b'"):
        await resolve(custom(None, base_url=two), {})


async def test_a_running_server_goes_ahead_of_a_key_that_other_programs_use(env, serve):
    env |= {"GROQ_API_KEY": "k", "MISTRAL_API_KEY": "k"}
    env["LMSTUDIO_HOST"] = await serve(listing("mistral-small"))

    for model in (None, "mistral-small"):
        assert (await resolve(Config(model=model), env)).choice.provider == "lmstudio"
    assert (await resolve(Config(model="mistral-large-4"), env)).choice.provider == "mistral"


async def test_a_server_on_this_machine_is_known_under_any_name(serve, tmp_path):
    catalog = Catalog(Home(tmp_path))
    ollama = listing("m") | {
        "/api/ps": {"models": []},
        "/api/show m": {"model_info": trained(9000)},
    }
    vllm = {"/v1/models": {"data": [{"id": "m", "max_model_len": 20_000}]}}

    async def target(answers):
        config = custom(base_url=f"http://{await serve(answers)}/v1")
        return await resolve(config.model_copy(update={"model_context_window": 64000}), {}, catalog)

    first, second = await target(ollama), await target(vllm)

    assert first.choice.wire_api == load_provider("ollama", Config(), {}).wire_api
    assert (first.context_window, first.free) == (9000, True)
    assert (second.context_window, second.free) == (20_000, False)
    assert "in place of model_context_window" in second.notes[0]


AZURE = {"AZURE_OPENAI_ENDPOINT": "https://mine.openai.azure.com/", "AZURE_OPENAI_API_KEY": "k"}
BEDROCK = {"AWS_REGION": "eu-west-1", "AWS_BEARER_TOKEN_BEDROCK": "k"}
MANTLE = "https://bedrock-mantle.eu-west-1.api.aws"
VERTEX = "aiplatform.googleapis.com/v1/projects/p-1/locations"


@pytest.mark.parametrize(
    ("provider", "model", "env", "wire_api", "url"),
    [
        ("azure", "deployed", AZURE, "responses", "https://mine.openai.azure.com/openai/v1"),
        ("bedrock", None, BEDROCK, "anthropic", f"{MANTLE}/anthropic/v1"),
        ("bedrock", "openai.gpt-6.2-sol", BEDROCK, "responses", f"{MANTLE}/openai/v1"),
        ("bedrock", "openai.gpt-oss-120b", BEDROCK, "chat", f"{MANTLE}/v1"),
        ("vertex", None, {}, "chat", f"https://{VERTEX}/global/endpoints/openapi"),
        (
            "vertex",
            None,
            {"GOOGLE_CLOUD_LOCATION": "us-east5"},
            "chat",
            f"https://us-east5-{VERTEX}/us-east5/endpoints/openapi",
        ),
    ],
)
async def test_a_clouds_address_comes_from_its_variables(provider, model, env, wire_api, url):
    env = env | {"GOOGLE_CLOUD_PROJECT": "p-1"}

    target = await resolve(Config(model_provider=provider, model=model), env)

    assert (target.choice.wire_api, target.endpoint.url("")) == (wire_api, url)
    assert target.needs_key_command(env) == (provider == "vertex")
    assert "x-api-key" not in target.endpoint.headers


async def test_an_azure_table_with_its_own_path_and_header_is_taken_as_it_is():
    url = "https://mine.openai.azure.com/openai/deployments/d?api-version=1"
    azure = {"base_url": url, "env_http_headers": {"api-key": "MINE"}}
    config = Config(model="d", model_provider="azure", model_providers={"azure": azure})

    target = await resolve(config, {"MINE": "k"})

    assert (target.choice.wire_api, target.endpoint.url("")) == ("chat", url)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/messages"])
async def test_anthropics_base_url_works_with_or_without_v1(line, scripted, ending):
    line.settings |= {"wire_api": "anthropic", "base_url": scripted.origin + ending}
    line.settings["http_headers"] = {"Anthropic-Version": "mine"}

    await line.reply()

    headers = scripted.requests[0].headers
    assert (headers["x-api-key"], headers["anthropic-version"]) == ("sk-very-secret", "mine")


@pytest.mark.parametrize(
    ("value", "origin"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":99", "http://127.0.0.1:99"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box.invalid/", "https://box.invalid"),
    ],
)
async def test_ollama_host_is_read_as_ollama_reads_it(value, origin):
    provider = load_provider("ollama", Config(), {"OLLAMA_HOST": value})

    assert build_endpoint(provider, {}).url("") == f"{origin}/v1"


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://api.model.invalid", "other.invalid", True),
        ("https://api.model.invalid", "a.invalid, .model.invalid", False),
        ("https://api.model.invalid", "*", False),
        ("http://api.model.invalid", "", False),
        ("https://localhost:1", "", False),
        ("https://127.0.0.2", "", False),
        ("https://[::1]:1", "", False),
    ],
)
async def test_the_proxy_is_skipped_for_no_proxy_and_loopback(url, no_proxy, proxied):
    env = {"HTTPS_PROXY": "proxy.invalid:3128", "NO_PROXY": no_proxy}

    target = await resolve(custom(base_url=url), env)

    assert target.endpoint.route.proxy == ("http://proxy.invalid:3128" if proxied else None)


@pytest.mark.parametrize(
    ("config", "env", "named"),
    [
        (Config(model_provider="opnai"), {}, "openai, anthropic"),
        (Config(model_provider="azure"), {}, "AZURE_OPENAI_ENDPOINT"),
        (Config(model_provider="bedrock"), {"AWS_REGION": "x.invalid/"}, "AWS_REGION"),
        (Config(model_provider="vertex"), {}, "GOOGLE_CLOUD_PROJECT"),
        (custom(base_url=None), {}, "base_url"),
        (custom(base_url="localhost:8080"), {}, "model_providers.mine.base_url"),
        (custom(base_url="http://host:port"), {}, "model_providers.mine.base_url"),
        (custom(base_url="http://me:hunter2@host"), {}, "env_key"),
        (custom(env_key="MY_KEY"), {}, "MY_KEY"),
        (custom(env_key="MY_KEY"), {"MY_KEY": "hunter2\r\nx: y"}, "MY_KEY"),
        (custom(http_headers={"a b": "hunter2"}), {}, "'a b'"),
        (custom(), {"ALL_PROXY": "socks5://me:hunter2@host"}, "ALL_PROXY"),
        (Config(), {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "nowhere"}, "OPENAI_BASE_URL"),
    ],
)
async def test_a_wrong_setting_is_named_and_no_secret_shown(config, env, named):
    with pytest.raises(ConfigError, match=named) as caught:
        await resolve(config, env)

    assert "hunter2" not in str(caught.value)


def test_extra_body_cannot_replace_the_conversation():
    with pytest.raises(ValidationError, match="messages"):
        custom(extra_body={"messages": []})


def test_key_variables_cover_built_in_and_configured_providers():
    names = key_variables(custom(env_key="MINE", env_http_headers={"api-key": "AZURE"}))

    assert names >= {"MINE", "AZURE", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY"}
