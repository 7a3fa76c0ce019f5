"""The `tandem` command: mounts each part's sub-commands by name, and renders their errors."""

import atexit
import errno
import gc
import io
import os
import sys
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn

import click

from tandem_protocol.errors import ErrorCode
from tandem_protocol.version import VERSION
from tandem_sdk.errors import RpcError, SdkError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

INTERRUPTED = 130
GC_THRESHOLD = 200_000
BAD_REQUESTS = (
    ErrorCode.CONFIG,
    ErrorCode.INVALID_REQUEST,
    ErrorCode.INVALID_PARAMS,
    ErrorCode.NOT_FOUND,
    ErrorCode.LIMIT,
    ErrorCode.BUSY,
)
START = "tandem_tui.commands:start"
# Each command has its line of help here, so that listing them imports none.
COMMANDS = {
    "resume": ("tandem_tui.commands:resume", "Open the TUI on an earlier or running thread."),
    "board": ("tandem_tui.commands:board", "Show all threads, and which of them need you."),
    "exec": ("tandem_cli.exec.command:exec_command", "Run one turn from a script."),
    "login": ("tandem_cli.login:login", "Save a model provider's key."),
    "logout": ("tandem_cli.login:logout", "Remove a saved key."),
    "import": ("tandem_cli.imports:import_command", "Bring over Claude Code's and Codex's setup."),
    "threads": ("tandem_cli.threads:threads", "List, search, name, fork and delete threads."),
    "undo": ("tandem_cli.undo:undo", "Take back a turn, or redo it."),
    "trust": ("tandem_cli.permissions:trust", "Approve a project's instructions and config."),
    "mcp": ("tandem_cli.mcp:mcp", "Add, list, enable and remove MCP servers."),
    "policy": ("tandem_cli.permissions:policy", "Explain what the rules make of a command."),
    "memory": ("tandem_cli.memory:memory", "List, add, edit and delete memories."),
    "worktree": ("tandem_cli.worktree:worktree", "List, show, apply and remove worktrees."),
    "proposals": ("tandem_cli.proposals:proposals", "Review what other agents' tasks propose."),
    "doctor": ("tandem_cli.doctor:doctor", "Check the model, config, sandbox and extensions."),
    "demo": (
        "tandem_server.commands.replay.command:demo",
        "Watch a bug being fixed, with no key or config.",
    ),
    "trace": ("tandem_server.commands.trace.command:trace", "Show what a thread saw and did."),
    "replay": (
        "tandem_server.commands.replay.command:replay_command",
        "Run a thread's tool calls again on a fresh copy.",
    ),
    "blame": ("tandem_cli.blame:blame", "Name the turn that wrote each line of a file."),
    "usage": ("tandem_cli.usage:usage", "Show tokens and cost, by day, project and more."),
    "eval": ("tandem_cli.eval.command:eval_command", "Measure a model on frozen tasks."),
    "harbor": ("tandem_cli.harbor.command:harbor", "Run Harbor with Tandem as its agent."),
    "daemon": ("tandem_cli.daemon:daemon", "Show or stop the daemon."),
    "app-server": (
        "tandem_server.commands.app_server:app_server",
        "Run the daemon in the foreground, or relay to it.",
    ),
    "token": ("tandem_server.commands.token:token", "Create, list and revoke credentials."),
    "acp": ("tandem_acp.command:acp_command", "Serve an editor over the Agent Client Protocol."),
    "codex": ("tandem_cli.codex:codex", "Run Codex's TUI on Tandem's threads."),
    "bridge": ("tandem_bridge.commands:bridge", "Take tasks from agents on a CommHub network."),
    "completion": ("tandem_cli.main:completion", "Print a shell's completion script."),
}
OWN_FLAGS = ("-h", "--help", "-V", "--version")
OTHER_WORDS = {"help": "--help", "version": "--version"}
# Other agents have these commands. Alone, such a word is not meant as a prompt.
ELSEWHERE = {
    "review": "In the TUI, /review reviews your changes.",
    "config": "In the TUI, /config opens config.toml, and `tandem doctor` checks it.",
    "update upgrade": "Upgrade Tandem with the tool that installed it.",
    "auth": "`tandem login` saves a provider's key.",
    "models": "In the TUI, /model lists the models.",
    "run": '`tandem exec "PROMPT"` runs one turn from a script.',
    "serve": "`tandem app-server` runs the daemon in the foreground.",
    "fork": "`tandem threads fork` copies a thread.",
    "apply": "`tandem worktree apply` brings in a worktree's changes.",
    "init": "In the TUI, /init has an AGENTS.md written.",
    "sessions session": "`tandem threads` lists the threads.",
    "status": "`tandem daemon status` shows the daemon, and /status in the TUI a thread.",
    "stop restart": "`tandem daemon stop` stops the daemon. The next command starts it again.",
    "list ls history": "`tandem threads` lists the threads.",
    "cost stats": "`tandem usage` shows tokens and cost.",
    "log logs": "`tandem trace` shows what a thread did.",
    "redo": "`tandem undo --redo` puts back a turn.",
    "new start chat": "`tandem` alone starts a thread.",
    "diff model permissions compact context export rewind skills hooks agents extensions": (
        "In the TUI, type it with a slash in front."
    ),
    "continue": "`tandem --continue` goes on with your last thread.",
}
TYPO_SIMILARITY = 0.75


def _load(target: str) -> click.Command:
    command: click.Command = resolve_name(target)
    return command


def _shared_flags() -> list[click.Option]:
    return [param for param in _load(START).params if isinstance(param, click.Option)]


def _first_word(args: list[str]) -> int:
    """Returns the index of the first argument that is neither a shared flag nor its value."""
    index = 0
    while index < len(args) and args[index].startswith("-") and args[index] != "--":
        index += 2 if any(args[index] in o.opts and not o.is_flag for o in _shared_flags()) else 1
    return index


def _refuse_typo(ctx: click.Context, words: list[str]) -> None:
    """Fails on a mistyped sub-command, which would otherwise go to the model as a prompt."""
    from difflib import get_close_matches

    if not words or words[0] == "--" or sum(not word.startswith("-") for word in words) > 2:
        return
    as_prompt = "To send it as a prompt, put `--` before it."
    for names, advice in ELSEWHERE.items():
        if words[0].lower() in names.split() and all(w.startswith("-") for w in words[1:2]):
            ctx.fail(f"No such command {words[0]!r}. {advice} {as_prompt}")
    known = [*COMMANDS, *OTHER_WORDS] if len(words) == 1 else list(COMMANDS)
    if close := get_close_matches(words[0].lower(), known, n=1, cutoff=TYPO_SIMILARITY):
        meant = OTHER_WORDS.get(close[0], close[0])
        ctx.fail(f"No such command {words[0]!r}. Did you mean `tandem {meant}`? {as_prompt}")


def _refuse_bytes(args: list[str]) -> None:
    try:
        " ".join(args).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise click.UsageError(f"An argument is not UTF-8, at {near!a}. Convert it.") from error


def _fail(message: str, code: int) -> NoReturn:
    from tandem_sdk.terminal import note

    note(f"Error: {message}")
    raise click.exceptions.Exit(code)


class RootGroup(click.Group):
    """The top command. It loads a sub-command only when used, and otherwise opens the TUI."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Runs as the whole program, and ends its process."""
        # Most objects are those of imported modules, and collecting finds no garbage among them.
        gc.set_threshold(GC_THRESHOLD)
        code: object = None

        @atexit.register
        def exit_quickly() -> None:
            # Threads have been joined by now, and the later exit handlers have run. What remains
            # is to free each object in turn, which would take a tenth of a short command's time.
            if isinstance(code, int):
                with suppress(OSError, ValueError):  # Python's own exit reports a failed flush.
                    for stream in filter(None, (sys.stdout, sys.stderr)):
                        stream.flush()
                    os._exit(code)

        try:
            self.main(*args, **kwargs)
        except SystemExit as ending:
            code = ending.code
            raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return _load(COMMANDS[name][0]) if name in COMMANDS else None

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        lines = {name: line for name, (_, line) in COMMANDS.items()}
        if incomplete.startswith("-"):
            options = [p for p in (*_shared_flags(), *self.get_params(ctx)) if p.opts]
            lines = {opt: getattr(each, "help", "") for each in options for opt in each.opts}
        return [
            CompletionItem(w, help=line) for w, line in lines.items() if w.startswith(incomplete)
        ]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in COMMANDS.items()])
        params = [*_shared_flags(), *self.get_params(ctx)]
        with formatter.section("Options"):
            formatter.write_dl([row for param in params if (row := param.get_help_record(ctx))])

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if args == ["-c"] and not extra.get("resilient_parsing"):  # Claude Code's short form.
            args = ["--continue"]
        at = _first_word(args)
        if at < len(args) and args[at] in COMMANDS:
            _refuse_bytes(args)
            # Codex's SDK puts `--config` before the sub-command.
            args = [args[at], *args[:at], *args[at + 1 :]]
        elif extra.get("resilient_parsing") and at > len(args):  # A flag's value is next.
            return _load(START).make_context(info_name, args, parent, **extra)
        elif not (extra.get("resilient_parsing") or set(args[:at]) & set(OWN_FLAGS)):
            _refuse_typo(click.Context(self, info_name=info_name), args[at:])
            return _load(START).make_context(info_name, args, parent, **extra)
        elif own := [arg for arg in args[:at] if arg in OWN_FLAGS]:
            args = own
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return ctx.command.invoke(ctx) if ctx.command is not self else super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except SdkError as error:
            _fail(
                str(error), 2 if isinstance(error, RpcError) and error.code in BAD_REQUESTS else 1
            )
        except BrokenPipeError:
            raise  # Click ends quietly.
        except OSError as error:
            if isinstance(error, FileNotFoundError) and error.filename is None:
                _fail("The current folder no longer exists. Change to one that does.", 2)
            if error.errno == errno.ENOSPC:
                sys.stdout = io.StringIO()  # Python would flush it again on exit, and complain.
            _fail(f"{error}.", 1)


@click.group(
    "tandem",
    cls=RootGroup,
    subcommand_metavar="[PROMPT | COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, "-V", "--version", message="tandem %(version)s")
def main() -> None:
    """A coding agent that people, scripts and other agents share.

    With no command, opens the TUI in this folder, and sends PROMPT if there is one.
    """


@click.command()
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish"), case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and names. Load it when the shell starts:

    \b
    eval "$(tandem completion bash)"    # in ~/.bashrc
    eval "$(tandem completion zsh)"     # in ~/.zshrc, after compinit
    tandem completion fish | source     # in ~/.config/fish/config.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(ctx.find_root().command, {}, "tandem", "_TANDEM_COMPLETE").source())
