"""Finds the language servers that are installed and may run in a project."""

import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tandem_server.agent.setup import Setup

# The protocol's name for each kind of file, where that is not the suffix itself.
LANGUAGE_IDS = {
    **dict.fromkeys((".py", ".pyi"), "python"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    **dict.fromkeys((".js", ".mjs", ".cjs"), "javascript"),
    ".tsx": "typescriptreact",
    ".jsx": "javascriptreact",
    ".rs": "rust",
}
MAX_TOP_LEVEL_NAMES = 500


class Program(Struct, frozen=True):
    """A language server's command, and the files that it serves."""

    command: tuple[str, ...]
    suffixes: tuple[str, ...]
    # One of these at a project's top shows that it has such files.
    markers: tuple[str, ...] = ()
    # It loads the project's plugins or build scripts.
    runs_project_code: bool = True

    @property
    def name(self) -> str:
        return os.path.basename(self.command[0])


_PYTHON = Program((), (".py", ".pyi"), ("pyproject.toml", "setup.py", "requirements.txt"), False)
# The first that is installed serves its suffixes.
KNOWN = (
    replace(_PYTHON, command=("basedpyright-langserver", "--stdio")),
    replace(_PYTHON, command=("pyright-langserver", "--stdio")),
    replace(_PYTHON, command=("ty", "server")),
    replace(_PYTHON, command=("pylsp",), runs_project_code=True),
    Program(
        ("typescript-language-server", "--stdio"),
        (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs"),
        ("package.json", "tsconfig.json"),
    ),
    Program(("gopls",), (".go",), ("go.mod",)),
    Program(("rust-analyzer",), (".rs",), ("Cargo.toml",)),
)


class Installed(Struct, frozen=True):
    """The program for each suffix, and whether the project seems to have a file for one."""

    programs: dict[str, Program]
    fits_project: bool


def find_installed(setup: Setup) -> Installed:
    """Finds the language servers on this machine. It blocks.

    An untrusted project gets no server that lies in it or that would run its code.
    """
    root, trusted = setup.authority.workspace, setup.project.trusted
    own = (f"{root}/.venv/bin", f"{root}/node_modules/.bin") if trusted else ()
    search_path = os.pathsep.join([*own, setup.env.get("PATH", "")])
    configured = [
        Program(each.command, tuple(f".{suffix.lstrip('*.')}" for suffix in each.extensions))
        for each in setup.config.lsp.servers.values()
    ]
    programs: dict[str, Program] = {}
    for program in (*configured, *KNOWN):
        wanted = [suffix for suffix in program.suffixes if suffix not in programs]
        path = shutil.which(program.command[0], path=search_path) if wanted else None
        if not (path and os.path.isabs(path)):
            continue
        inside = any(each.is_relative_to(setup.project.root) for each in _both_paths(path))
        if trusted or not (program.runs_project_code or inside):
            programs |= dict.fromkeys(
                wanted, replace(program, command=(path, *program.command[1:]))
            )
    return Installed(programs, bool(programs) and _has_files_for(programs, root))


def _both_paths(path: str) -> tuple[Path, Path]:
    return Path(path), Path(path).resolve()


def _has_files_for(programs: dict[str, Program], root: str) -> bool:
    markers = {marker for program in programs.values() for marker in program.markers}
    for folder in (root, f"{root}/src"):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, MAX_TOP_LEVEL_NAMES):
                if entry.name in markers or os.path.splitext(entry.name)[1] in programs:
                    return True
    return False
