"""Makes the owner's token. It has few imports, since a daemon needs it before it listens."""

import secrets

from tandem_protocol.home import Home
from tandem_server.core.files import replace_file


def new_secret() -> str:
    return f"tdm_{secrets.token_urlsafe(32)}"


def owner_secret(home: Home) -> str:
    """Returns the owner's token, which is made on first use and again if its file is gone."""
    path = home.owner_token
    if not (path.exists() and (secret := path.read_text().strip())):
        secret = new_secret()
        replace_file(path, f"{secret}\n".encode())
    return secret
