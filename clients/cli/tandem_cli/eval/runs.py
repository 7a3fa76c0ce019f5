"""Keeps a run's folder: its plan, the results so far, and a Tandem home with its threads."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import tomlkit
from pydantic import BaseModel, ValidationError

from tandem_cli.eval.suite import BadInput, read_toml
from tandem_protocol.files import write_atomically
from tandem_protocol.home import Home
from tandem_sdk import local
from tandem_sdk.config import plain_keys

# These keys are kept, and so are those that start with "model". The rest would differ from one
# person to the next, or reach past the sandbox.
KEPT_KEYS = ("profile", "sandbox_backend", "edit_tools")
# A thread's processes end when it is unloaded.
LIMITS = {"thread_idle_s": 0.5}


class RunPlan(BaseModel):
    """What a run was asked to do. It is stored as run.json."""

    format: Literal[1] = 1
    version: str
    suite: str
    # This maps each task's name to its digest.
    tasks: dict[str, str]
    repeats: int
    # These are fields of `Choices`.
    choices: dict[str, Any]
    # This is the model that the choices led to, once it is known.
    model: str | None = None


class Attempt(BaseModel):
    """The result of one attempt at one task. It is stored as a line of results.jsonl."""

    task: str
    repeat: int
    # The harness or the provider failed. Then it is neither finished nor wrong, and is not counted.
    error: str | None = None
    # The turn ended by the model's own answer.
    finished: bool = False
    # The check passed.
    correct: bool = False
    reason: str = ""
    steps: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    seconds: float = 0
    thread_id: str | None = None


@dataclass
class Run:
    """A run's folder and its plan."""

    folder: Path
    plan: RunPlan

    @classmethod
    def create(cls, folder: Path, plan: RunPlan) -> Self:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise BadInput(f"{folder} is not empty. Give --out a new folder, or use --resume.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        run = cls(folder, plan)
        run.save_plan()
        return run

    @classmethod
    def open(cls, wanted: str, home: Home) -> Self:
        """Opens the run that `wanted` names: a folder, or a name among the home's runs."""
        folder = (Path(wanted) if os.path.isdir(wanted) else runs_of(home) / wanted).resolve()
        try:
            return cls(folder, RunPlan.model_validate_json((folder / "run.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise BadInput(f"{wanted!r} is not a run. Look in {runs_of(home)}.") from error
        except ValidationError as error:
            raise BadInput(
                f"{folder / 'run.json'} is damaged, or from a newer Tandem. Start a new run."
            ) from error

    @property
    def home(self) -> Home:
        return Home(self.folder / "home")

    def ledger(self, attempt: Attempt) -> Path | None:
        return self.home.ledger(attempt.thread_id) if attempt.thread_id else None

    def save_plan(self) -> None:
        content = self.plan.model_dump_json(indent=2) + "\n"
        write_atomically(self.folder / "run.json", content.encode())

    def attempts(self) -> list[Attempt]:
        """Returns the last attempt at each task and repeat. Damaged lines are skipped."""
        found = {}
        with suppress(FileNotFoundError), (self.folder / "results.jsonl").open("rb") as lines:
            for line in lines:
                with suppress(ValidationError):
                    attempt = Attempt.model_validate_json(line)
                    found[attempt.task, attempt.repeat] = attempt
        return [found[key] for key in sorted(found)]

    def add(self, attempt: Attempt) -> None:
        with (self.folder / "results.jsonl").open("a+b") as file:
            torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * torn + attempt.model_dump_json().encode() + b"\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                lock = local.locked(self.folder / "run.lock", fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.enter_context(lock)
            except BlockingIOError as error:
                raise BadInput(f"{self.folder} is being run already. Wait for that.") from error
            stack.callback(self.home.keys.unlink, missing_ok=True)
            yield

    def copy_config(self, own: Home) -> None:
        """Gives the run's daemon the person's models and providers, but no extensions."""
        values = read_toml(own.config) if own.config.exists() else {}
        limits = plain_keys(values).get("limits")
        cost = plain_keys(limits).get("max_cost_usd") if isinstance(limits, dict) else None
        kept = _model_keys(values) | {"limits": LIMITS | ({"max_cost_usd": cost} if cost else {})}
        if isinstance(profiles := values.get("profiles"), dict):
            tables = {name: each for name, each in profiles.items() if isinstance(each, dict)}
            kept["profiles"] = {name: _model_keys(each) for name, each in tables.items()}
        local.make_home(self.home)
        self.home.config.touch(0o600)
        self.home.config.write_text(tomlkit.dumps(kept))
        # The keys are only linked, and only until the run ends, since people share a run's folder.
        self.home.keys.unlink(missing_ok=True)
        self.home.keys.symlink_to(own.keys)


def _model_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in plain_keys(table).items() if k.startswith("model") or k in KEPT_KEYS}


def runs_of(home: Home) -> Path:
    return home.root / "evals"
