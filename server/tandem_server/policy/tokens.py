"""Credentials: the owner's, and those that people make. Of those, only hashes are stored."""

import hashlib
import hmac
import math
import os
import re
import secrets
import time

from pydantic import BaseModel, ValidationError

from tandem_protocol.home import Home
from tandem_protocol.methods.daemon import NewToken, TokenCreate
from tandem_protocol.vocabulary import ROLES, Role
from tandem_server.core.authority import OWNER_NAME, Principal
from tandem_server.core.errors import ConfigError, NotFound, StorageError, TandemError
from tandem_server.core.files import lock_folder, replace_file
from tandem_server.policy.owner_token import new_secret, owner_secret

# Format 2 adds expiry, which a reader of format 1 would ignore.
FORMAT = 2
OWNER = Principal(name=OWNER_NAME, role="human")
NAME = re.compile(r"[^\s\x00-\x1f\x7f-\x9f][^\x00-\x1f\x7f-\x9f]{0,219}")


class Token(BaseModel, defer_build=True):
    """A token as it is stored: its hash, and the principal that it stands for."""

    sha256: str
    principal: Principal
    created_at: int
    expires_at: int | None = None
    # This tells apart two tokens of one name from the same second. Older tokens lack it.
    created_ns: int | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


class TokenFile(BaseModel, defer_build=True):
    """The contents of the home's file of tokens."""

    format: int = FORMAT
    tokens: list[Token]


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def lowered(principal: Principal, role: Role) -> Principal:
    """Returns the principal with the role that its client asked for.

    A client may ask for less than its credential's role, and never for more.
    """
    if ROLES.index(role) >= ROLES.index(principal.role):
        return principal
    if role == "script":
        return principal.model_copy(update={"role": role})
    return Principal(name=principal.name, role=role, max_sandbox="read-only", history="private")


class Tokens:
    """Makes, finds and revokes the tokens of a home."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def principal_for(self, secret: str) -> Principal | None:
        digest = _digest(secret)
        if hmac.compare_digest(digest, _digest(owner_secret(self._home))):
            return OWNER
        found = (t.principal for t in self._valid() if hmac.compare_digest(t.sha256, digest))
        return next(found, None)

    def principal_named(self, name: str) -> Principal | None:
        if name == OWNER.name:
            return OWNER
        return next((t.principal for t in self._valid() if t.principal.name == name), None)

    def valid_since(self, name: str) -> int | None:
        """Returns when the token of this name was made, if it still works."""
        if name == OWNER.name:
            return 0
        return next((t.created_at for t in self._valid() if t.principal.name == name), None)

    def identity_of(self, name: str) -> int | None:
        """Returns a number that no other token of this name has had, if the token still works."""
        if name == OWNER.name:
            return 0
        found = (t for t in self._valid() if t.principal.name == name)
        return next((t.created_ns or t.created_at for t in found), None)

    def _valid(self) -> list[Token]:
        return [token for token in self.all() if not token.expired]

    def all(self) -> list[Token]:
        path = self._home.tokens
        try:
            stored = TokenFile.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return []
        except (OSError, ValidationError) as error:
            raise StorageError(f"{path} is damaged. Delete it, and make new tokens.") from error
        if stored.format > FORMAT:
            raise StorageError(f"{path} is in format {stored.format}. Upgrade Tandem to use it.")
        return stored.tokens

    def create(self, request: TokenCreate) -> NewToken:
        principal, secret = self._principal(request), new_secret()
        token = Token(sha256=_digest(secret), principal=principal, created_at=int(time.time()))
        token.created_ns = time.time_ns()
        if request.expires_in_seconds:
            token.expires_at = math.ceil(time.time() + request.expires_in_seconds)
        with lock_folder(self._home.root):
            others = [each for each in self.all() if each.principal.name != principal.name]
            if (earlier := self.valid_since(principal.name)) and not request.replace:
                raise ConfigError(
                    f"A token named {principal.name!r} exists. Revoke it, or pick another name."
                )
            # Grants and rules go by these times. They pass only to a token of the same role.
            if earlier and (was := self.principal_named(principal.name)):
                if was.role == principal.role:
                    token.created_at, token.created_ns = earlier, self.identity_of(was.name)
                else:
                    token.created_at = max(token.created_at, earlier + 1)
            self._store([*others, token])
        return NewToken(name=principal.name, token=secret)

    def revoke(self, name: str) -> None:
        with lock_folder(self._home.root):
            tokens = self.all()
            others = [each for each in tokens if each.principal.name != name]
            if len(others) == len(tokens):
                raise NotFound(f"No token is named {name!r}. See `tandem token list`.")
            self._store(others)

    def _store(self, tokens: list[Token]) -> None:
        content = TokenFile(tokens=tokens).model_dump_json(exclude_none=True, indent=2)
        replace_file(self._home.tokens, content.encode())

    def _principal(self, request: TokenCreate) -> Principal:
        role, thread_id = request.role, request.thread_id
        name = request.name or f"{role}-{secrets.token_hex(3)}"
        if name == OWNER.name or not NAME.fullmatch(name):
            raise ConfigError(f"{name!r} cannot name a token. Pick another name, on one line.")
        if role != "script" and (request.roots or request.max_sandbox):
            raise ConfigError("Only a script's token takes --root and --max-sandbox.")
        if (role == "agent") != (thread_id is not None):
            raise ConfigError("An agent's token needs --thread, and no other token takes it.")
        if role == "human":
            return Principal(name=name, role=role)
        if role == "script":
            roots = tuple(map(os.path.realpath, request.roots)) or None
            cap = request.max_sandbox or "workspace-write"
            return Principal(name=name, role=role, max_sandbox=cap, roots=roots)
        if not os.path.isfile(self._home.ledger(thread_id or "")):
            raise TandemError(f"There is no stored thread {thread_id}. See `tandem threads`.")
        return Principal(
            name=name,
            role=role,
            max_sandbox="read-only",
            thread_id=thread_id,
            history=request.history,
        )
