"""Defines the paths that are hidden from sandboxed commands and from the file tools.

They are the places where a developer's home keeps credentials and private history, and the paths
that the user adds with `hidden_paths`.
"""

import os
import pwd
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace
from platformdirs import user_cache_path

from tandem_protocol.home import Home
from tandem_server.core.files import Stamp, stamp_of
from tandem_server.core.globs import Glob, globs_of
from tandem_server.core.repository import checkout_of

# Each line is a folder below the home, and then the names in it.
_STORES = """
    . .anet .tandem .ssh .gnupg .netrc .authinfo .authinfo.gpg .git-credentials
    . .aws .azure .kube .oci .aliyun .boto .s3cfg .gsutil .mc .fly .railway .sfdx .sf .databrickscfg
    . .vault-token .terraformrc .sentryclirc .cloudflared .chef .password-store .op .pki .env
    . .pgpass .pg_service.conf .my.cnf .mylogin.cnf .snowsql .dbt .kaggle .msmtprc .fetchmailrc
    . .wakatime.cfg .ethereum .bitcoin .electrum .mozilla .thunderbird .Xauthority .secrets
    . .git-credential-cache .librewolf .var/app
    . .bash_history .zsh_history .zhistory .histfile .history .sh_history .ash_history .zsh_sessions
    . .bash_sessions .python_history .node_repl_history .irb_history .psql_history .mysql_history
    . .sqlite_history .rediscli_history .dbshell .Rhistory .lesshst .viminfo .mongodb
    . .claude.json .claude.json.backup .aider.conf.yml .continue .copilot
    .claude .credentials.json backups file-history history.jsonl projects shell-snapshots
    .codex auth.json .credentials.json history.jsonl sessions archived_sessions shell_snapshots
    .gemini oauth_creds.json .env tmp
    .qwen oauth_creds.json
    .pi/agent auth.json sessions
    .cargo credentials credentials.toml
    .docker config.json
    .gem credentials
    .ivy2 .credentials
    .m2 settings-security.xml
    .pulumi credentials.json
    .subversion auth
    .terraform.d credentials.tfrc.json
    .ipython/profile_default history.sqlite
    .cache/huggingface token stored_tokens
    .local/state/nvim shada
"""
_CONFIG_STORES = """
    . gcloud gh glab-cli hub doctl hcloud scw rclone op sops stripe netlify configstore .wrangler
    . ngrok github-copilot goose cursor 1Password keepassxc filezilla
    git credentials
    containers auth.json
    helm repositories.yaml registry
    pypoetry auth.toml
"""
_DATA_STORES = """
    . keyrings kwalletd python_keyring atuin com.vercel.cli
    fish fish_history
    opencode auth.json mcp-auth.json storage
    uv credentials
    gem credentials
"""
# Browsers and other programs that keep cookies and logins in their profiles.
_PROFILES = ("BraveSoftware", "Slack", "Signal", "discord", "Bitwarden", "Claude")
_EDITORS = ("Code", "Cursor", "VSCodium", "Windsurf")
_PROFILES_ON_LINUX = (
    "google-chrome",
    "google-chrome-beta",
    "chromium",
    "microsoft-edge",
    "mozilla",
)
_PROFILES_ON_MACOS = ("Google/Chrome", "Chromium", "Microsoft Edge", "Firefox", "Arc")


def _paths(table: str) -> tuple[str, ...]:
    rows = (line.split() for line in table.strip().splitlines())
    return tuple(f"{folder}/{name}".removeprefix("./") for folder, *names in rows for name in names)


_APPS = (*_PROFILES, *(f"{editor}/User/globalStorage" for editor in _EDITORS))
if sys.platform == "darwin":
    _IN_CONFIG = _paths(_CONFIG_STORES)
    _OF_THE_SYSTEM = (
        *_paths("Library Keychains Cookies Safari Mail Messages Containers/com.apple.Safari"),
        *(f"Library/Application Support/{name}" for name in (*_APPS, *_PROFILES_ON_MACOS)),
    )
else:
    _IN_CONFIG = (*_paths(_CONFIG_STORES), *_APPS, *_PROFILES_ON_LINUX, "vivaldi", "opera")
    _OF_THE_SYSTEM = _paths("snap firefox chromium brave thunderbird")

# Files and folders below a user's home, which are hidden whole.
CREDENTIALS = (
    *_paths(_STORES),
    *(f".config/{name}" for name in _IN_CONFIG),
    *(f".local/share/{name}" for name in _paths(_DATA_STORES)),
    *_OF_THE_SYSTEM,
)


def _below(folder: str) -> tuple[str, ...]:
    return tuple(name[len(folder) + 1 :] for name in CREDENTIALS if name.startswith(f"{folder}/"))


# The variables that move them, each with the credentials' names below what it names.
RELOCATED = {
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AZURE_CONFIG_DIR"), ("",)),
    **dict.fromkeys(("CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS"), ("",)),
    **dict.fromkeys(("GH_CONFIG_DIR", "GNUPGHOME", "KUBECONFIG", "NETRC", "HISTFILE"), ("",)),
    **dict.fromkeys(("PGPASSFILE", "PASSWORD_STORE_DIR", "SOPS_AGE_KEY_FILE"), ("",)),
    "CARGO_HOME": _below(".cargo"),
    "CLAUDE_CONFIG_DIR": (*_below(".claude"), ".claude.json"),
    "CODEX_HOME": _below(".codex"),
    "DOCKER_CONFIG": _below(".docker"),
    "HF_HOME": _below(".cache/huggingface"),
    "XDG_CONFIG_HOME": _below(".config"),
    "XDG_DATA_HOME": _below(".local/share"),
    "ZDOTDIR": (".zsh_history", ".zhistory"),
}

# Hidden files whose values are masked too, since a command without a sandbox can print them.
TOKEN_FILES = _paths("""
    . .netrc .git-credentials .env .my.cnf
    .aws credentials
    .cargo credentials.toml
    .claude .credentials.json
    .codex auth.json
    .config gh/hosts.yml git/credentials
    .docker config.json
""")

# Files that hold settings and may hold tokens, each with the variable that names another place for
# it. A command gets a copy without the tokens, and the file itself only if a human approves.
MIXED_FILES = {
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".condarc": "CONDARC",
    ".bundle/config": "BUNDLE_USER_CONFIG",
    ".config/go/env": "GOENV",
    ".wgetrc": "WGETRC",
    **dict.fromkeys((".gitconfig", ".config/git/config", ".hgrc", ".curlrc", ".gemrc"), ""),
    **dict.fromkeys((".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".config/pnpm/rc"), ""),
    **dict.fromkeys((".m2/settings.xml", ".gradle/gradle.properties", ".cargo/config.toml"), ""),
    ".nuget/NuGet/NuGet.Config": "",
}
# These files hold tokens too, but no tool needs them while the network is off.
UPLOAD_FILES = (".pypirc", ".composer/auth.json", ".config/composer/auth.json")
# Settings whose tokens no command needs, with the network or without.
STARTUP_FILES = _paths("""
    . .bashrc .bash_profile .profile .zshrc .zshenv .zprofile .Renviron
    .config fish/config.fish fish/fish_variables opencode/opencode.json
    .claude settings.json
    .codex config.toml
    .cursor mcp.json
    .gemini settings.json
""")
MIXED_NAMES = (*MIXED_FILES, *UPLOAD_FILES, *STARTUP_FILES)


# These names are protected even inside a writable folder.
READ_ONLY_NAMES = (".git", ".tandem")
UNREADABLE_NAMES = (".anet",)
# No command writes these or their parents. An edit there needs a human's approval.
SKILL_FOLDERS = (".agents/skills", ".claude/skills")
SETTINGS_FOLDERS = (".agents", ".claude", ".codex", ".opencode")

# `Boundaries.of` reads only these variables.
BOUNDARY_VARIABLES = (
    "HOME",
    "TANDEM_HIDDEN_PATHS",
    *RELOCATED,
    *filter(None, MIXED_FILES.values()),
)
# The values in files with these names are masked in every turn.
VALUE_FILES = """.env .env.* .env-* .env_* *.env .envrc .flaskenv .dev.vars .dev.vars.* .secrets
    .git-credentials .netrc .npmrc .pypirc .yarnrc.yml *.key *.pem *.tfvars credentials
    credentials.json service-account*.json id_dsa id_ecdsa id_ed25519 id_rsa local.settings.json
    secrets.json secrets.properties secrets.toml secrets.yaml secrets.yml"""
# Files with these names are closed to another agent's task, which could encode a masked value.
SECRET_FILES = (
    *VALUE_FILES.split(),
    ".pgpass",
    "*.jks",
    "*.keystore",
    "*.p12",
    "*.pfx",
    "*.tfstate",
)
SECRET_FILE_TEMPLATES = (".env.example", ".env.sample", ".env.template", ".dev.vars.example")


def is_secret_file(name: str) -> bool:
    name = name.lower()
    return name not in SECRET_FILE_TEMPLATES and any(fnmatchcase(name, p) for p in SECRET_FILES)


def is_secret_path(relative: str) -> bool:
    """Tells whether a file may hold secrets, by its name or that of a folder on the way to it."""
    return any(map(is_secret_file, relative.split("/")))


class Boundaries(Struct, frozen=True, dict=True):
    """What is hidden from commands and file tools. Paths are resolved, and need not exist."""

    hidden: tuple[Path, ...]
    # The folder of skills is readable although it lies in a hidden folder.
    skills: Path
    # The user's home folders: the sender's, the daemon's and the account's.
    homes: tuple[str, ...] = ()
    # The patterns of `hidden_paths` that have wildcards. What they matched is in `hidden`.
    globs: tuple[Glob, ...] = ()
    # The files with both settings and tokens that exist, each with its usual name in a home.
    mixed: tuple[tuple[Path, str], ...] = ()
    patterns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, home: Home, env: Mapping[str, str], patterns: Sequence[str] = (), workspace: str = "/"
    ) -> Self:
        """Finds the hidden paths for one turn. It blocks.

        `env` is the sender's environment, whose HOME may be neither the daemon's nor the account's.
        """
        users = (env.get("HOME") or os.path.expanduser("~"), os.path.expanduser("~"), _own_home())
        homes = tuple(dict.fromkeys(map(os.path.realpath, users)))
        named = env.get("TANDEM_HIDDEN_PATHS", "").split(os.pathsep)
        extra = {str(home.root), *(os.path.realpath(p) for p in named if os.path.isabs(p))}
        extra.add(str(layers_folder()))
        for variable in RELOCATED.keys() & env.keys():
            places = filter(os.path.isabs, env[variable].split(os.pathsep))
            paths = (f"{p}/{name}".rstrip("/") for p in places for name in RELOCATED[variable])
            extra.update(map(os.path.realpath, filter(_is_file_or_folder, paths)))
        globs = tuple(globs_of(patterns, homes[0], str(checkout_of(workspace)))) if patterns else ()
        extra.update(glob.base for glob in globs if not glob.rest)
        globs = tuple(dict.fromkeys(glob for glob in globs if glob.rest))
        extra.update(str(path) for glob in globs for path in glob.find())
        stores = tuple(map(_stores_in, homes))
        mixed = dict(pair for each in stores[::-1] for pair in each.mixed)
        for name, variable in MIXED_FILES.items():
            if os.path.isabs(path := env.get(variable, "")) and os.path.isfile(path):
                mixed[Path(os.path.realpath(path))] = name
        hidden = _all_hidden(tuple(each.hidden for each in stores), frozenset(extra))
        return cls(hidden, home.skills, homes, globs, tuple(mixed.items()), tuple(patterns))

    def also_in(self, workspace: str) -> Self:
        """Returns a copy whose relative patterns also apply to another checkout of the project."""
        if not self.patterns:
            return self
        globs = list(globs_of(self.patterns, self.homes[0], str(checkout_of(workspace))))
        hidden = (*self.hidden, *(Path(glob.base) for glob in globs if not glob.rest))
        return replace(self, hidden=hidden, globs=(*self.globs, *(g for g in globs if g.rest)))

    def named_in(self, workspace: str) -> tuple[Glob, ...]:
        """Returns the patterns of `hidden_paths` that reach into a checkout. It blocks."""
        if not self.patterns:
            return ()
        globs = globs_of(self.patterns, self.homes[0], top := str(checkout_of(workspace)))
        return tuple(dict.fromkeys(filter(None, (glob.below(top) for glob in globs))))

    def hides(self, path: str) -> bool:
        """Tells whether a path is hidden.

        Letter case is ignored, as some file systems ignore it.
        """
        folded, names = path.casefold(), self._folded
        while folded:
            if folded in names:
                return True
            folded = folded.rpartition("/")[0]
        return any(glob.matches(path) for glob in self.globs)

    def token_files(self) -> list[str]:
        """Returns the files outside the workspace whose secret values are masked."""
        stores = (f"{home}/{name}" for home in self.homes[:1] for name in TOKEN_FILES)
        config = str(self.skills.parent / "config.toml")
        return [*(str(path) for path, _ in self.mixed), *filter(_is_file_or_folder, stores), config]

    @cached_property
    def _folded(self) -> frozenset[str]:
        return frozenset(str(path).casefold() for path in self.hidden)


def layers_folder() -> Path:
    """Returns the folder that holds what sandboxed commands have written to package caches."""
    return _resolved(user_cache_path("tandem") / "sandbox")


@lru_cache(maxsize=16)
def _resolved(path: Path) -> Path:
    return path.resolve()


def find_matches(patterns: Sequence[str], home: str, workspace: str) -> frozenset[Path]:
    """Returns the paths that the wildcards of `hidden_paths` match now. It blocks."""
    globs = set(globs_of(patterns, os.path.expanduser(home), str(checkout_of(workspace))))
    return frozenset(path for glob in globs if glob.rest for path in glob.find())


class _Stores(Struct, frozen=True):
    """The credential stores of one home folder."""

    hidden: frozenset[str]
    mixed: tuple[tuple[Path, str], ...]
    # The existing folders that lead to the stores, each with its stamp when it was read.
    folders: tuple[tuple[str, Stamp], ...]


_stores: dict[str, _Stores] = {}


def _stores_in(home: str) -> _Stores:
    """Returns a home's stores. This runs every turn, so they are cached until a folder changes."""
    known = _stores.get(home)
    if known and all(stamp_of(folder) == was for folder, was in known.folders):
        return known
    real = {"": home}
    folders = {home: stamp_of(home)}

    def resolve(name: str) -> str:
        if name not in real:
            parent, _, leaf = name.rpartition("/")
            if (folder := resolve(parent)) not in folders:
                folders[folder] = stamp_of(folder)
            path = os.path.join(folder, leaf)
            real[name] = (
                os.path.realpath(path) if folders[folder] and os.path.islink(path) else path
            )
        return real[name]

    # A link to /dev/null is not hidden. People use one to turn a history off.
    hidden = frozenset(path for path in map(resolve, CREDENTIALS) if not path.startswith("/dev/"))
    mixed = tuple(
        (Path(resolve(name)), name) for name in MIXED_NAMES if os.path.isfile(resolve(name))
    )
    if len(_stores) >= 64:
        _stores.clear()
    stamps = tuple((folder, was) for folder, was in folders.items() if was or folder == home)
    known = _stores[home] = _Stores(hidden, mixed, stamps)
    return known


@cache
def _own_home() -> str:
    return pwd.getpwuid(os.getuid()).pw_dir


def _is_file_or_folder(path: str) -> bool:
    """Returns False for devices too, since people name /dev/null to turn such a file off."""
    return os.access(path, os.F_OK) and (os.path.isfile(path) or os.path.isdir(path))


@lru_cache(maxsize=16)
def _all_hidden(stores: tuple[frozenset[str], ...], extra: frozenset[str]) -> tuple[Path, ...]:
    return tuple(map(Path, sorted(extra.union(*stores))))
