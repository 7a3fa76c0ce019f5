"""Learns from a refused request how to send one that the server takes.

What is learned goes into `ModelChoice.options`, which the ledger stores with each request.
"""

import hashlib
import re
from typing import Any, NamedTuple

from tandem_server.core.conversation import ModelChoice, Prompt
from tandem_server.models.endpoint import Endpoint
from tandem_server.models.errors import Failure
from tandem_server.models.request import WIRES, request_head

MAX_REMEMBERED = 256
SMALLEST_OUTPUT_LIMIT = 256
UNWANTED = r"unsupported|not supported|unknown|unrecogni[sz]ed|extra.(input|forbid)|not permitted"
OUTPUT_LIMIT = r"\bmax_(\w+_)?tokens\b"
# Servers speak of a field in these words without naming it. The keys are a path's last part.
PARAPHRASES = {
    "summary": r"reasoning summar",
    "effort": r"\beffort\b",
    "reasoning_effort": r"\beffort\b|reasoningEffort",
    "output_config": r"\beffort\b",
    "include": r"encrypted content is not supported",
    "stream_options": r"include_usage",
    "think": r"support thinking|think value",
    "thinking": r"adaptive thinking|support thinking|thinking is not supported|budget_tokens",
}


class Adjustment(NamedTuple):
    """A change to a request's options that may get it accepted."""

    # This completes the sentence "Trying again …".
    change: str
    options: dict[str, Any]


# These errors tell what a chat template, or a vendor under an unknown name, needs of the history.
HISTORY_RULES = {
    r"roles must alternate|role .?user.? after role .?tool": Adjustment(
        "with strictly alternating roles", {"alternate": True}
    ),
    r"call id.{0,200}length (of )?9": Adjustment("with other call ids", {"call_ids": "mistral"}),
    r"single tool.calls?": Adjustment("with one call in each message", {"single_calls": True}),
    r"reasoning_content.{0,60}(missing|passed back)|missing.{0,20}reasoning_content": Adjustment(
        "with reasoning_content on every call", {"calls_need": "reasoning_text"}
    ),
    r"missing.{0,20}thought.signature": Adjustment(
        "with a signature on every call", {"calls_need": "thought_signature"}
    ),
}

# This holds the choices that worked, by the server's URL and the digest of the refused choice.
_remembered: dict[tuple[str, str], ModelChoice] = {}


def adjust(choice: ModelChoice, failure: Failure) -> tuple[ModelChoice, str] | None:
    """Returns a choice that avoids this failure, and says what changed. No change is made twice."""
    if not (found := _for_history(choice, failure) or _for_parameter(choice, failure)):
        return None
    options = {"adjusts": _digest(choice)} | choice.options | found.options
    return choice.model_copy(update={"options": options}), found.change


def remember(choice: ModelChoice, endpoint: Endpoint) -> None:
    """Keeps an adjusted choice. Call it only after a reply, so that a wrong guess is not kept."""
    if refused := choice.options.get("adjusts"):
        _remembered[endpoint.url(""), refused] = choice
        if len(_remembered) > MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]


def as_remembered(choice: ModelChoice, endpoint: Endpoint) -> ModelChoice:
    """Returns the adjusted choice that this server took in place of this one, if there is any."""
    return _remembered.get((endpoint.url(""), _digest(choice)), choice) if _remembered else choice


def _digest(choice: ModelChoice) -> str:
    return hashlib.sha256(choice.model_dump_json().encode()).hexdigest()[:12]


def _for_history(choice: ModelChoice, failure: Failure) -> Adjustment | None:
    # llama-server answers 500 when a template raises an error.
    refused = failure.kind in ("bad_request", "reasoning_rejected", "unavailable")
    if not refused or "merge_users" not in choice.options:
        return None
    for words, rule in HISTORY_RULES.items():
        if _says(failure, words) and not rule.options.items() <= choice.options.items():
            return rule
    if _says(failure, "reasoning_content") and _says(failure, UNWANTED):
        return _without(choice, "reasoning_content")
    return None


def _for_parameter(choice: ModelChoice, failure: Failure) -> Adjustment | None:
    if failure.kind != "bad_request":
        return None
    if _says(failure, OUTPUT_LIMIT) and (limit := choice.options.get("max_output_tokens")):
        numbers = map(int, re.findall(r"(?<![\w.-])[0-9]{3,9}(?![\w-])", failure.said))
        if most := max((n for n in numbers if SMALLEST_OUTPUT_LIMIT <= n < limit), default=0):
            return Adjustment(f"with an output limit of {most}", {"max_output_tokens": most})
    head = request_head(choice, Prompt("-", (), (), "-"))
    for path in WIRES[choice.wire_api].optional:
        outer, _, inner = path.partition(".")
        sent = inner in head.get(outer, ()) if inner else outer in head or path == "cache_control"
        ours = outer not in choice.options.get("extra_body", ())
        if sent and ours and _names(failure, path) and (found := _without(choice, path)):
            return found
    return None


def _without(choice: ModelChoice, path: str) -> Adjustment | None:
    omitted = choice.options.get("omit", [])
    return None if path in omitted else Adjustment(f"without {path}", {"omit": [*omitted, path]})


def _names(failure: Failure, path: str) -> bool:
    name = re.escape(path)
    if path.isalpha():  # An ordinary word names a field only where it is set apart as one.
        before = r"^|[`'\"]|(parameter|argument|field|property|supplied)s?\W+"
        name = rf"({before}){name}\b(?!.? block)"
    paraphrase = PARAPHRASES.get(path.rpartition(".")[2], name)
    return failure.parameter == path or _says(failure, f"{name}|{paraphrase}")


def _says(failure: Failure, pattern: str) -> bool:
    return re.search(pattern, failure.said, re.IGNORECASE) is not None
