"""Asks for a model and about trust, so that nobody has to write TOML to start."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from tandem_protocol.methods.daemon import ConfigWrite, TrustRead, TrustSet
from tandem_protocol.methods.models import (
    MAX_KEY_CHARS,
    Login,
    Model,
    ModelCheck,
    ModelList,
    ProviderList,
)
from tandem_protocol.methods.threads import ThreadSettingsUpdate
from tandem_sdk import RpcError
from tandem_sdk.display import short_path
from tandem_tui.dialogs import enter_secret, enter_text, pick
from tandem_tui.session import Question, Session
from tandem_tui.text.lines import BAD, BOLD, DIM, Line, split
from tandem_tui.widgets.controls import Entry

Other = Literal["key", "server", "name", "again", "demo"]
NOTHING_FOUND = (
    "No model was found. Paste a provider's API key, or start Ollama, llama-server or LM Studio "
    "and look again."
)
PASTE_KEY: Entry[Model | Other] = Entry("key", "Paste an API key…", "Tandem keeps it for next time")
OTHERS: list[Entry[Model | Other]] = [
    Entry("server", "Another server…", "by its address"),
    Entry("name", "Another model…", "by its name, if its provider does not list it"),
    Entry("again", "Look again"),
]
DEMO: Entry[Model | Other] = Entry("demo", "Try the demo", "a scripted fix; needs no model or key")
WIRE_APIS = [
    Entry("chat", "Chat Completions", "most compatible servers"),
    Entry("responses", "Responses", "OpenAI's newer API"),
    Entry("anthropic", "Anthropic Messages"),
]


async def set_up(session: Session) -> None:
    has_model = bool(session.transcript.settings.model)
    configured = session.client.home.config.exists() or "model" in session.choices
    first = not (has_model and configured) and not session.transcript.turns
    if first and (choice := await choose_model(session, "Welcome to Tandem. Choose a model", DEMO)):
        await use_model(session, *choice, save=True)
    await ask_about_trust(session, always=first)


async def choose_model(
    session: Session, title: str, *extra: Entry[Model | Other]
) -> tuple[str, str] | None:
    """Returns the provider and name of a model that has answered, or None if none was chosen."""
    client, settings = session.client, session.transcript.settings
    problem: list[Line] = []
    logged_in = None
    while True:
        session.ui.flash("Looking for models…")
        try:
            models = [each for each in (await client.call(ModelList())).data if not each.hidden]
        except RpcError as error:
            models, problem = [], split((str(error), BAD))
        session.ui.flash("")
        entries: list[Entry[Model | Other]] = [Entry(m, m.model, m.description) for m in models]
        now = settings.model_provider, settings.model
        current = next((m for m in models if (m.model_provider, m.model) == now), None)
        current = next((m for m in models if m.model_provider == logged_in), current)
        intro = problem or ([] if models else [Line((NOTHING_FOUND, DIM))])
        choice = await pick(session, title, [*entries, PASTE_KEY, *extra, *OTHERS], intro, current)
        problem = []
        try:
            match choice:
                case None:
                    return None
                case "demo":
                    session.app.exit("demo")
                    return None
                case "key":
                    logged_in = await _choose_key(session)
                case "server":
                    await _add_server(session)
                case "name" if named := await _name_model(session):
                    return await check_model(session, *named)
                case Model():
                    return await check_model(session, choice.model_provider, choice.model)
        except (RpcError, ValueError) as error:
            problem = split((str(error), BAD))


async def check_model(session: Session, provider: str, model: str) -> tuple[str, str]:
    session.ui.flash(f"Checking that {model} answers…")
    answer = await session.client.call(ModelCheck(model=model, model_provider=provider or None))
    session.ui.flash("")
    return answer.model_provider, answer.model


async def use_model(session: Session, provider: str, model: str, *, save: bool) -> None:
    client, thread_id = session.client, session.thread.id
    if save:
        await client.call(ConfigWrite(values={"model": model, "model_provider": provider}))
    await client.call(
        ThreadSettingsUpdate(thread_id=thread_id, model=model, model_provider=provider)
    )
    where = f" Saved in {short_path(str(client.home.config))}." if save else ""
    session.ui.note(f"{model} ({provider}) answers, and is this thread's model.{where}")


async def _choose_key(session: Session) -> str | None:
    """Returns the provider whose key was saved."""
    providers = (await session.client.call(ProviderList())).data
    entries = [
        Entry(each, each.name, "logged in" if each.saved_for else each.origin or "needs an address")
        for each in providers
        if not each.local
    ]
    if not (provider := await pick(session, "Whose key is it?", entries)):
        return None
    if provider.problem:
        raise ValueError(provider.problem)
    key = await enter_secret(session, f"Paste the key for {provider.origin}", MAX_KEY_CHARS)
    if key:
        await _save_key(session, provider.id, key)
    return provider.id if key else None


async def _save_key(session: Session, provider: str, key: str) -> None:
    session.ui.flash("Checking the key…")
    try:
        saved = await session.client.call(Login(provider=provider, key=key))
    finally:
        session.ui.flash("")
    session.ui.note(
        " ".join([f"The key is saved. `tandem logout {provider}` removes it.", *saved.warnings])
    )


async def _name_model(session: Session) -> tuple[str, str] | None:
    usual = session.transcript.settings.model_provider
    provider = await enter_text(session, "Its provider", usual or "openai")
    model = provider is not None and await enter_text(session, "The model's name")
    return (provider or usual, model) if model else None


async def _add_server(session: Session) -> None:
    if not (url := await enter_text(session, "The server's address", "http://127.0.0.1:8080/v1")):
        return
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url} is not an address such as http://127.0.0.1:8080/v1.")
    if not (wire_api := await pick(session, "Which API does it speak?", WIRE_APIS)):
        return
    title = "Its key, or the environment variable that holds it (empty if it needs none)"
    if (key := await enter_secret(session, title, MAX_KEY_CHARS)) is None:
        return
    env_key = key if key in session.env else None
    if not env_key and re.fullmatch(r"[A-Z]+(_[A-Z]+)+", key):
        # The error does not repeat the text, in case it is the key itself.
        raise ValueError("That variable is not set. Export it, then start Tandem again.")
    host = "local" if parts.hostname in ("localhost", "127.0.0.1", "::1") else parts.hostname
    name = re.sub(r"\W+", "-", f"{host} {parts.port or ''}".strip())
    table: dict[str, Any] = {"base_url": url, "wire_api": wire_api, "env_key": env_key}
    values = {f"model_providers.{name}.{field}": value for field, value in table.items()}
    await session.client.call(ConfigWrite(values=values))
    if key and not env_key:
        await _save_key(session, name, key)


async def ask_about_trust(session: Session, *, always: bool = False, again: bool = False) -> None:
    """Asks whether to trust the project, if the answer would change which files are read.

    With `always` it also asks about an undecided project that has no such files. With `again` it
    asks in any case.
    """
    client, cwd = session.client, session.cwd
    trust = await client.call(TrustRead(cwd=cwd))
    undecided = not trust.decided and (always or trust.files)
    if not (again or undecided or (trust.trusted and trust.skipped)):
        return
    root = short_path(trust.root)
    changed = trust.trusted and trust.skipped
    title = f"Trust the changed files of {root}?" if changed else f"Trust {root}?"
    meaning = "Trust lets a project's instructions, config, skills and hooks steer the agent."
    files = [
        Line(short_path(path, trust.root), gutter=["  "]) for path in trust.skipped or trust.files
    ]
    keys = {"y": "yes, trust it", "n": "no, work without them", "escape": "ask next time"}
    heading = [Line((title, BOLD)), Line((meaning, DIM))]
    if (key := await session.ui.ask(Question(heading, files, keys))) != "escape":
        await client.call(TrustSet(cwd=cwd, trusted=key == "y"))
        session.ui.note(
            f"{root} is {'trusted' if key == 'y' else 'not trusted'}. /trust changes that."
        )
