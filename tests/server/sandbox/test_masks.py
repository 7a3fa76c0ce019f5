"""Which values count as secrets, how they are masked, and how an edit gets them back."""

import base64
import random
import textwrap
from functools import partial

import pytest

from support.extending import hooks_json, write
from tandem_protocol.home import Home
from tandem_protocol.text import shorten
from tandem_sdk.testing import call
from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.errors import EditError
from tandem_server.core.secrets import MaskedStream, Secrets
from tandem_server.core.text import CUT_MARK, clip, end_of, start_of
from tandem_server.sandbox.streams import Cleaner, HeadAndTail
from tandem_server.workspace import edits
from tandem_server.workspace.paths import Workspace

KEY, PASSWORD = "q7Lm2vXw9Rt4Zp8Kc3Nb", "v4ult-Gr33n-0tter"
ENV = f"PORT=3000\r\nAPI_KEY={KEY}\r\nDB=postgres://app:{PASSWORD}@db:5432/shop\r\nDEBUG=1"


@pytest.fixture
def survey(workspace, user_home, tmp_path):
    def survey(files, **env):
        for name, text in files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        env |= {"HOME": str(user_home)}
        authority = Authority(sandbox="workspace-write", approval="never", workspace=str(workspace))
        boundaries, secrets = Boundaries.of(Home(tmp_path / "state"), env), Secrets()
        secrets.survey(str(workspace), boundaries, env, ())
        return Workspace(authority, boundaries, secrets)

    return survey


@pytest.mark.parametrize(
    ("name", "line", "masked"),
    [
        (".env", f"API_KEY={KEY} # live", "API_KEY=[secret:API_KEY] # live"),
        (".env", f'export A_TOKEN = "{KEY}"', 'export A_TOKEN = "[secret:A_TOKEN]"'),
        (".env", f"# OLD_KEY='{KEY}'", "# OLD_KEY='[secret:OLD_KEY]'"),
        (".env", f"STRIPE={KEY}", "STRIPE=[secret:STRIPE]"),
        (".env", "DB_PASS=swordfish", "DB_PASS=[secret:DB_PASS]"),
        (".env", "PASSPHRASE=plum river engine", "PASSPHRASE=[secret:PASSPHRASE]"),
        (".env", f"A_KEY={KEY}\nB_KEY={KEY}", "A_KEY=[secret:A_KEY]\nB_KEY=[secret:B_KEY]"),
        ("a/b/.env.local", f"R=redis://:{PASSWORD}@h/0", "R=redis://:[secret:R]@h/0"),
        (".env", f"U=https://h/x?a=1&api_key={KEY}", "U=https://h/x?a=1&api_key=[secret:U]"),
        (".env", f"WEBHOOK_URL=https://h/{KEY}", "WEBHOOK_URL=https://h/[secret:WEBHOOK_URL]"),
        (".env", f'A_KEY="{KEY}\n{KEY[::-1]}"', 'A_KEY="[secret:A_KEY]\n[secret:A_KEY]"'),
        (".npmrc", f"//h/:_authToken={KEY}", "//h/:_authToken=[secret:_authToken]"),
        ("secrets.json", f'{{"a":1,"apiKey":"{KEY}"}}', '{"a":1,"apiKey":"[secret:apiKey]"}'),
        ("secrets.yml", f"db:\n  password: {PASSWORD}", "db:\n  password: [secret:password]"),
        (
            "a.pem",
            f"-----BEGIN PRIVATE KEY-----\n{KEY}",
            "-----BEGIN PRIVATE KEY-----\n[secret:a.pem]",
        ),
    ],
)
def test_secrets_are_masked_by_name(survey, name, line, masked):
    assert survey({name: line}).secrets.mask(line) == masked


def test_settings_placeholders_and_words_are_no_secrets(survey):
    lines = """PORT=3000 NODE_ENV=development API_KEY=your-api-key-here DB_PASSWORD=postgres
        SECRET_KEY=changeme TOKEN=${OTHER_TOKEN} JWT_ALGORITHM=HS256 AUTH_URL=http://localhost:3000
        KEY_FILE=certs/a.pem SESSION_SECRET=dev-secret-key TOKEN_TTL=3600 AUTH_ENABLED=true
        DB=postgres://postgres:password@db/app A_KEY=<paste> PASSWORD=password123 B_KEY=xxxxxxxx"""
    text = "\n".join(lines.split())
    files = {".env": f"{text}\nPASS=swordfish", ".env.example": f"API_KEY={KEY}"}
    source = f"{text}\nfish = 'swordfish'  # {KEY}"
    assert survey(files, PWD="/srv/a9", GIT_SHA=KEY).secrets.mask(source) == source


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(survey, encoding):
    secrets = survey({".env": f"API_KEY={KEY}\r\nA=1".encode(encoding)}).secrets
    assert secrets.mask(f"({KEY})") == "([secret:API_KEY])"


@pytest.mark.parametrize("piece", ["a=", 'a="', "://a:", "<a> ", "key=${", "a_key=b9c8\n"])
def test_an_odd_file_does_not_hold_up_its_secrets(survey, piece):
    secrets = survey({".env": f"API_KEY={KEY}\n{piece * 100_000}"}).secrets
    assert secrets.mask(KEY) == "[secret:API_KEY]"


def test_variables_are_masked_also_as_a_program_decodes_them(survey):
    secrets = survey({}, INDEX="https://me:a%40b9-plum-7@h/simple", MY_TOKEN=KEY).secrets
    assert secrets.mask(f"a%40b9-plum-7 a@b9-plum-7 {KEY}") == (
        "[secret:INDEX] [secret:INDEX] [secret:MY_TOKEN]"
    )


def test_an_encoded_value_is_masked_at_any_place_and_however_it_is_split(survey):
    space = survey({".env": f"API_KEY={KEY}?>~"})
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.b16encode):
        for lead in range(30):
            encoded = encode(f"{'.' * lead}{KEY}?>~ and more".encode()).decode()
            text = "\n  ".join(textwrap.wrap(encoded, 24, break_on_hyphens=False))
            stream, masked = MaskedStream(space.secrets, space.authority), space.secrets.mask(text)
            rest = "".join(masked.replace("[secret:API_KEY]", "").split())
            assert len(rest) <= len(encode(b"." * (lead + 11))) and text.count(
                "\n"
            ) == masked.count("\n")
            pieces = [stream.feed(line) for line in text.splitlines(keepends=True)]
            streamed = "".join(pieces) + stream.feed("", final=True)
            assert len("".join(streamed.replace("[secret:API_KEY]", "").split())) <= len(rest) + 3


@pytest.mark.parametrize(
    "dump",
    [
        "00000000: 4b3d 7137 4c6d 3276 5877 3952 7434 5a70  K=q7Lm2vXw9Rt4Zp\n"
        "00000010: 384b 6333 4e62 0a                        8Kc3Nb.",
        "00000000  4b 3d 71 37 4c 6d 32 76  58 77 39 52 74 34 5a 70  |K=q7Lm2vXw9Rt4Zp|\n"
        "00000010  38 4b 63 33 4e 62 0a                              |8Kc3Nb.|",
    ],
)
def test_the_rows_of_a_hex_dump_are_masked_whole(survey, dump):
    masked = survey({".env": ENV}).secrets.mask(dump)
    assert [row[10:] for row in masked.split("\n")] == ["[secret:API_KEY]"] * 2


def test_a_stream_is_masked_the_same_however_it_is_split(survey):
    space, chance = survey({".env": ENV + "\nPASS=otter"}), random.Random(1)
    pieces = [KEY, PASSWORD, KEY[:7], "PASS=otter", "PASS=", " ", "\n", "q"]
    for _ in range(200):
        rest = text = "".join(chance.choices(pieces, k=8))
        stream, out = MaskedStream(space.secrets, space.authority), ""
        while rest:
            size = chance.randint(1, 12)
            out, rest = out + stream.feed(rest[:size]), rest[size:]
        assert out + stream.feed("", final=True) == space.secrets.mask(text)


def test_a_cut_leaves_no_part_of_a_value(survey):
    space = survey({".env": ENV})
    kept = HeadAndTail(1 << 20)
    kept.add(f"{KEY}\n".encode() * 50)
    for size in range(100, 150):
        masked = space.secrets.mask_output(kept.text(Cleaner(), size, True)[0], space.authority)
        assert "omitted" in masked
        assert not any(KEY[n : n + 3] in masked for n in range(len(KEY) - 2))


@pytest.mark.parametrize(
    "cut",
    [
        clip,
        shorten,
        partial(clip, whole_words=True),
        lambda text, size: clip(clip(text, size + 40), size),
    ],
)
def test_every_way_to_shorten_leaves_a_mark_by_which_part_of_a_value_is_masked(survey, cut):
    space = survey({".env": ENV})
    for size in range(600, 650):
        masked = space.secrets.mask_output(cut(f"{KEY}," * 50, size), space.authority)
        assert CUT_MARK.search(masked)
        assert not any(KEY[n : n + 3] in masked for n in range(len(KEY) - 2))


def test_a_cut_at_whole_words_shows_nothing_of_a_value_out_of_reach():
    text = f"{KEY} " * 50
    for size in range(100, 150):
        kept = start_of(text, size), end_of(text, size), clip(text, size, whole_words=True)
        assert {word for each in kept for word in each.split() if word in KEY} == {KEY}


async def test_a_long_result_of_a_clients_tool_or_a_hook_leaks_no_value(tandem, model, project):
    def around(chars):
        return f"{'a' * (chars // 2 - 19)} {KEY} {'b ' * chars}"

    def dump() -> str:
        """Dumps."""
        return around(40_000)

    write(project / ".env", ENV)
    write(project / "said", around(10_000))
    write(tandem.home.root / "hooks.json", hooks_json(UserPromptSubmit=("", "cat said")))
    thread = await (await tandem.client()).start_thread(project, tools=[dump])
    model.queue(call("dump"))
    await thread.run("Go")

    assert model.requests[-1].count("characters cut]") == 2
    assert KEY[:6] not in (tandem.home.threads / f"{thread.id}.jsonl").read_text()


def test_a_forged_cut_does_not_confirm_a_guess_at_a_value_out_of_reach(survey):
    space = survey({".env": ENV}, MY_TOKEN="Zz81-out-of-reach-77a")
    task = space.authority.model_copy(update={"workspace_only": True})
    for guess, reader in (("Zz81", space.authority), (KEY[:4], task)):
        text = f"{guess}[... 1 bytes omitted ...]"
        assert space.secrets.mask_output(text, reader) == text
        assert MaskedStream(space.secrets, reader).feed(guess) == guess


def test_a_split_shows_little_of_a_value_out_of_reach(survey):
    space = survey({}, MY_TOKEN=KEY)
    kept = HeadAndTail(1 << 20)
    kept.add(f"a {KEY}\n".encode() * 50)
    for size in range(100, 150):
        masked = space.secrets.mask_output(kept.text(Cleaner(), size, True)[0], space.authority)
        assert set(masked.partition("[...")[0].split()) == {"a", "[secret:MY_TOKEN]"}
        assert set(masked.partition("...]")[2].split()) == {"a", "[secret:MY_TOKEN]"}
    stream = MaskedStream(space.secrets, space.authority)
    assert [stream.feed(KEY[:3]), stream.feed(KEY[3:])] == [KEY[:3], "[secret:MY_TOKEN]"]


def test_an_edit_keeps_the_real_values(survey, workspace):
    space = survey({".env": ENV})
    hunk = "@@\n-PORT=3000\n+PORT=4000\n API_KEY=[secret:API_KEY]"
    patch = f"*** Begin Patch\n*** Update File: .env\n{hunk}\n*** End Patch"
    edits.commit(edits.plan_patch(space, patch))
    edits.commit(edits.plan_edit(space, ".env", "5432/shop", "6543/test", False))
    expected = ENV.replace("3000", "4000").replace("5432/shop", "6543/test")
    assert (workspace / ".env").read_bytes().decode() == expected

    reordered = "DB=postgres://app:[secret:DB]@db/x\n# API_KEY=[secret:API_KEY]\n"
    edits.commit(edits.plan_write(space, ".env", reordered))
    expected = f"DB=postgres://app:{PASSWORD}@db/x\r\n# API_KEY={KEY}\r\n"
    assert (workspace / ".env").read_bytes().decode() == expected
    edits.commit(edits.plan_write(space, "notes.md", "A mask looks like [secret:NAME].\n"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("API_KEY=", "PUBLIC="),
        ("API_KEY", "NEW_KEY"),
        ("@db", "@elsewhere.invalid"),
        ("DEBUG=1", "DEBUG=[secret:API_KEY]"),
        ("DEBUG=1", "API_KEY=[secret:API_KEY]"),
        ("secret", "hidden"),
        ("[secret:API_KEY]", "[secret:DB]"),
    ],
)
def test_a_mask_cannot_be_moved_copied_or_damaged(survey, old, new):
    with pytest.raises(EditError, match="only stands for a secret"):
        edits.plan_edit(survey({".env": ENV}), ".env", old, new, True)


def test_a_secret_goes_to_no_other_file(survey):
    space = survey({".env": ENV})
    with pytest.raises(EditError, match="only stands for a secret"):
        edits.plan_write(space, ".env.local", "API_KEY=[secret:API_KEY]\n")
    move = "*** Begin Patch\n*** Update File: .env\n*** Move to: page.txt\n*** End Patch"
    with pytest.raises(EditError, match="holds secrets"):
        edits.plan_patch(space, move)
