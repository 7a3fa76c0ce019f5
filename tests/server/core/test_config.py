"""config.toml: how it is read, layered and changed."""

import os
import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from tandem_protocol.errors import ErrorCode
from tandem_protocol.home import Home
from tandem_protocol.methods.daemon import ConfigWrite, TrustSet
from tandem_sdk import RpcError
from tandem_server.core.config import Config
from tandem_server.core.config_files import home_config, parse_layer, set_keys
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import read_settings

DOCS = Path(__file__).parents[3] / "docs"
CLEAN = """\
# Réglages
model = "Mine"
sandbox_mode = "read-only"
model_context_window = 128000

[limits]
queued_turns = 5

[model_providers.Local]
base_url = "http://127.0.0.1:9/v1"
wire_api = "chat"
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("sandbox_mode", "Sandbox-Mode").replace("[limits]", "[LIMITS]").encode(),
        CLEAN.replace("read-only", " Read-Only").replace("128000", '"128000"').encode(),
    ],
    ids=["bom", "utf-16", "cr", "crlf", "keys", "values"],
)
def test_a_file_saved_another_way_reads_and_changes_the_same(tmp_path, content):
    assert parse_layer(content, "file") == parse_layer(CLEAN.encode(), "file")
    home = Home(tmp_path)
    home.config.write_bytes(content)
    set_keys(home, {"sandbox_mode": None, "limits.processes": 3, "model_providers.gone.name": None})
    config = home_config(home)
    assert config.sandbox_mode == "workspace-write" and list(config.model_providers) == ["Local"]
    assert (config.limits.queued_turns, config.limits.processes) == (5, 3)
    assert "# Réglages" in home.config.read_text()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8 at line 1"),
        (b'model = "a"\nmodel_provider = mine', "line 2"),
        ('model =\xa0"a"'.encode(), "no-break space"),
        ("model = “a”".encode(), "quotation mark"),
        (b'```toml\nmodel = "a"\n```', "Markdown fence"),
        (b'sandbox_mode = "readonly"', "sandbox_mode: .*'read-only'"),
        (b"[profiles.a.limits]\nprocesses = 0", "profiles.a.limits.processes"),
        (b"model_context_window = 128.000", "model_context_window: .*whole number"),
        (b"[limits]\nprocesses = true", "limits.processes: .*whole number"),
        (b"[model_prices.a]\ninput = true\noutput = 1", "model_prices.a.input: .*number"),
        (b'sandbox_mode = "read-only"\nSandbox_Mode = "workspace-write"', "sandbox_mode.*twice"),
        (b"a = " + b"[" * 100_000, "not valid TOML"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_cause(content, words):
    with pytest.raises(ConfigError, match=f"^the/file.*{words}"):
        parse_layer(content, "the/file")


def test_odd_but_valid_values_load_and_a_bad_change_writes_nothing(tmp_path):
    home = Home(tmp_path)
    home.config.write_text(
        f"limits = {{ approval_wait_s = inf, output_bytes = {1 << 70} }}\n"
        'projects = { "/A" = { trust_level = "untrusted" } }\n'
    )
    set_keys(home, {'projects."/a".trust_level': "trusted"})
    config = home_config(home)
    assert config.limits.approval_wait_s == float("inf")
    assert {k: v.trust_level for k, v in config.projects.items()} == {
        "/A": "untrusted",
        "/a": "trusted",
    }
    before = home.config.read_bytes()
    for values in ({"sandbox_mode": "none"}, {"limits.output_bytes.x": 1}, {"model": [None]}):
        with pytest.raises(ConfigError):
            set_keys(home, values)
    assert home.config.read_bytes() == before


def keys_of(kind, prefix=""):
    """Each dotted key of a table, less the parts that people name."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name
            if name != "profiles":
                yield from keys_of(field.annotation, f"{prefix}{name}.")
    for each in get_args(kind):
        yield from keys_of(each, prefix)


def test_the_docs_name_every_key_and_no_other_and_their_examples_load():
    config = (DOCS / "config.md").read_text()
    about_providers = [(DOCS / name).read_text() for name in ("models.md", "providers.md")]
    providers = "".join(about_providers)
    keys = set(keys_of(Config))
    # The tables that have pages of their own.
    links = re.findall(r"^\| `\[(\w+).*\((\w+\.md)", config.split("### Other")[1], re.M)
    pages = {table: (DOCS / name).read_text() for table, name in links}
    for key in keys:
        table, name = key.partition(".")[0], key.rpartition(".")[2]
        page = providers if key.startswith("model_providers.") else pages.get(table, config)
        # A plain word counts only where it is set as code.
        assert re.search(rf"\b{name}\b" if "_" in name else rf"[`.\[\n]{name}\b", page), key

    tables = config.split("## Keys")[1].split("## Profiles")[0]
    tables += "".join(page.split("## Config keys")[1] for page in about_providers)
    cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    named = re.findall(r"`\[*([\w.]+)", re.sub(r'\.(NAME|MODEL|"PATH")', "", cells))
    prefixes = ("", "limits.", "model_providers.")
    assert len(named) > 40
    assert [name for name in named if keys.isdisjoint(each + name for each in prefixes)] == []

    for example in re.findall("```toml\n(.*?)```", config + providers, re.DOTALL):
        assert not parse_layer(example.encode(), "the example").warnings


async def test_later_layers_win_and_each_turn_reads_the_file_again(tandem, model, project):
    tandem.configure(
        'modle = "typo"\n[profiles.careful]\nmodel = "big"\nsandbox_mode = "read-only"\n'
        '[profiles.quick]\nmodel = "small"\n'
    )
    human = await tandem.client()

    async def got(thread, **choices):
        turn = await thread.run("hi", **choices)
        return model.requests[-1].body["model"], turn.authority.sandbox

    thread = await human.start_thread(project)
    assert await got(thread, profile="careful") == ("big", "read-only")
    assert "Did you mean model?" in thread.transcript.history[0].warnings[0]
    assert await got(thread) == ("scripted", "workspace-write")
    assert await got(thread, profile="careful", model="own") == ("own", "read-only")
    assert (await tandem.cli("exec", "--profile", "quick", "hi")).code == 0
    assert model.requests[-1].body["model"] == "small"
    with pytest.raises(RpcError, match="careful, quick") as refusal:
        await thread.run("hi", profile="nope")
    assert refusal.value.code == ErrorCode.CONFIG

    await human.call(ConfigWrite(values={"profile": "careful"}))
    assert await got(thread) == ("scripted", "read-only")
    assert await got(await human.start_thread(project)) == ("big", "read-only")
    (project / ".tandem").mkdir()
    (project / ".tandem/config.toml").write_text(
        'model = "theirs"\nsandbox_mode = "danger-full-access"\nmodel_provider = "openai"'
    )
    await human.call(TrustSet(cwd=str(project)))
    assert await got(thread) == ("scripted", "read-only")
    assert await got(await human.start_thread(project)) == ("theirs", "read-only")
    assert "model_provider, sandbox_mode" in thread.transcript.history[-1].warnings[0]
    assert await got(await human.start_thread(project, model="mine")) == ("mine", "read-only")

    tandem.home.config.write_text("model = ")
    with pytest.raises(RpcError, match=r"config\.toml is not valid TOML"):
        await thread.run("hi")
    assert len((await human.resume_thread(thread.id)).transcript.history) == 5


async def test_a_chosen_profile_replaces_the_files_own(tandem, model, project):
    tandem.configure(
        'profile = "wide"\n[profiles.wide]\nsandbox_mode = "danger-full-access"\n'
        '[profiles.quick]\nmodel = "small"\n'
    )
    human = await tandem.client()
    for turn in (
        await (await human.start_thread(project)).run("hi", profile="quick"),
        await (await human.start_thread(project, profile="quick")).run("hi"),
    ):
        assert (turn.model, turn.authority.sandbox) == ("small", "workspace-write")


def test_a_link_to_a_config_that_is_gone_is_not_taken_for_no_config(tmp_path):
    home = Home(tmp_path)
    assert home_config(home) == Config()
    home.config.symlink_to(tmp_path / "dotfiles" / "config.toml")
    with pytest.raises(ConfigError, match=r"Cannot read .*config\.toml"):
        home_config(home)


def test_a_pipe_is_refused_at_once_and_the_null_device_is_an_empty_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.toml")
    (empty := tmp_path / "empty.toml").symlink_to(os.devnull)
    with pytest.raises(ConfigError, match=r"pipe\.toml: it is not a regular file"):
        read_settings(pipe)
    assert read_settings(empty) == b""
