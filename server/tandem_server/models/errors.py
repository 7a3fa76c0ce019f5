"""Defines the errors of model requests, and decides what a provider's error means."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from tandem_server.core.conversation import ModelChoice
from tandem_server.core.errors import TandemError

ErrorKind = Literal[
    "unauthorized",
    "quota",
    "rate_limited",
    "unavailable",
    "overflow",
    "reasoning_rejected",
    # The request may pass with the choice in `ModelError.adjusted`.
    "adjustable",
    "bad_request",
]

# An overflow is any error that speaks of the prompt's size and of an excess, in whatever words.
PROMPT = r"context.?(length|window|size|limit)|prompt|\binputs?\b|messages|conversation|n.ctx"
EXCESS = (
    r"exceed|too.(long|large|big|many)|(longer|larger|greater|more) than|overflow|(not|n't) fit"
    r"|max(imum)?.(context|prompt|input)|reduce the (length|size|number)|(over|beyond|above) the"
    r"|must (be <|have (less|fewer|at most))|range of input|is full"
)
# These other things can be too large as well.
OTHER_EXCESS = r"(?<![a-z])image|time.?out|timed out|deadline|memory"
OUTPUT_LIMIT = r"max.(\w+.)?tokens|(completion|output) tokens"
THROTTLED = r"rate.?limit|throttl|too many requests"
OVERLOADED = (
    r"overload|at capacity|over capacity|high demand|(server|engine|service) is (too )?busy"
)
POLICY = r"_policy|policy_violation|content_filter|usage polic|content management policy|moderation"
# The server could not read a call that the model wrote.
MALFORMED = (
    r"tool_use_failed|malformed.function.call|(pars(e|ing)) (the )?(tool.?call|input at pos)"
)
# These codes blame the request, which would fail again.
PERMANENT = r"invalid|unsupported|mismatch|not_found|_too_|image|bad_?request|validation"
WAIT = (
    r"(?:again|retry|wait|resets?)(?: in| after| for)? ((?:[0-9.]{1,12} ?[hms][a-z]{0,12} ?){1,4})"
)
SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
QUOTA = (
    r"insufficient_quota|credit_balance_exhausted|credit balance is too low|billing_not_active"
    r"|billing_error|_spend_limit_(exceeded|reached)|organization_usage_limit_exceeded"
    r"|specified (\w+ )?api usage limits|quotaid\W+\w*perday"
)
REASONING = (
    r"encrypted.content|bound to a different conversation|thought.signature|reasoning_content"
    r"|signature.{0,20}thinking|redacted_thinking|item with id.{0,100}not found"
    r"|required 'reasoning' item|'reasoning' was provided without"
)
# Errors inside a stream have no HTTP status, so their code gives them one.
STATUS_OF_CODE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
}


class ModelError(TandemError):
    """A request failed for good. The message names the provider, the cause and the next step."""

    def __init__(
        self, message: str, kind: ErrorKind, said: str = "", adjusted: ModelChoice | None = None
    ) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind
        # These are the provider's own words, without our advice. They are empty if it never
        # answered.
        self.said = said
        self.adjusted = adjusted


@dataclass(eq=False)
class Failure(Exception):
    """One attempt at a request failed, and the client decides whether to try again.

    `cause` completes a sentence that starts with the provider's name. `said` is quoted after it.
    """

    kind: ErrorKind
    cause: str
    said: str = ""
    retry: bool = False
    wait_s: float | None = None
    # This replaces the advice that goes with the kind.
    advice: str | None = None
    # The server has too much to do, which is worth a longer wait than a fault is.
    busy: bool = False
    # The server blames this field of the request.
    parameter: str | None = None
    # This is set if the error is how the model's reply ended, and no fault of the request.
    stop: Literal["refusal", "malformed"] | None = None
    # The provider itself sent this error. Otherwise `said` comes from a library.
    answered: bool = False


def hung_up() -> Failure:
    return Failure("unavailable", "hung up before the reply was complete", retry=True)


def http_failure(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    """Classifies an HTTP response that is not a stream."""
    text = body.decode(errors="replace")
    try:
        payload = json.loads(text)
    except (ValueError, RecursionError):
        payload = text
    failure = _classify(f"answered HTTP {status}", _error_of(payload), status)
    failure.answered = True
    if (wait_s := _wait_s(headers)) is not None:
        failure.wait_s = wait_s
        if status == 402:  # OpenRouter: credit is held by requests still in flight.
            failure.kind, failure.retry, failure.busy = "rate_limited", True, True
    if hint := headers.get("x-should-retry"):
        failure.retry = hint == "true"
    return failure


def stream_failure(payload: Any) -> Failure:
    """Classifies an error that came inside a stream, after status 200."""
    error = _error_of(payload)
    code, kind = str(error.get("code")), str(error.get("type"))
    numeric = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
    status = numeric or STATUS_OF_CODE.get(code) or STATUS_OF_CODE.get(kind)
    status = status or (400 if re.search(PERMANENT, f"{code} {kind}", re.IGNORECASE) else 500)
    return replace(_classify("reported an error", error, status), answered=True)


def _error_of(payload: Any) -> dict[str, Any]:
    match payload:
        case [first, *_]:  # Gemini
            return _error_of(first)
        case {"error": dict() | str() as inner}:
            return _error_of(inner)
        case dict():
            return payload
    return {"message": str(payload or "")}


def _classify(cause: str, error: dict[str, Any], status: int) -> Failure:
    whole = json.dumps(error, ensure_ascii=False, separators=(",", ":"))
    said = str(error["message"]) if "message" in error else whole
    if isinstance(upstream := error.get("metadata"), dict) and "raw" in upstream:  # OpenRouter
        said += f": {upstream['raw']}"

    def says(pattern: str) -> re.Match[str] | None:
        return re.search(pattern, whole, re.IGNORECASE)

    codes = f"{error.get('code')} {error.get('type')}"
    words = f"{said} {codes}".replace("_", " ").lower()
    if status == 402 or says(QUOTA):
        return Failure("quota", cause, said)
    # No wait helps a request that is larger than a whole minute's allowance.
    if status == 413 or "request too large" in words:
        return Failure("overflow", cause, said)
    if status == 429 or re.search(THROTTLED, words):
        delay = says(r'"retryDelay":"([0-9]{1,9})[0-9.]*s"')  # Gemini; the fraction rounds up.
        wait_s = int(delay[1]) + 1 if delay else _wait_in(words)
        return Failure("rate_limited", cause, said, True, wait_s, busy=True)
    if says(MALFORMED) and not re.search(r"arguments as json", words):  # That is our history.
        return Failure("bad_request", cause, said, stop="malformed")
    if re.search(POLICY, f"{said} {codes}", re.IGNORECASE):
        return Failure("bad_request", cause, said, stop="refusal")
    if status != 401 and _is_overflow(words):
        return Failure("overflow", cause, said)
    if status in (401, 403) or says("api key not valid|valid api key"):
        return Failure("unauthorized", cause, said)
    parameter = error["param"] if isinstance(error.get("param"), str) else None
    if status in (400, 404, 422) and says(REASONING) and parameter != "include":
        return Failure("reasoning_rejected", cause, said)
    if says(r"image.{0,40}not supported|not support.{0,20}image|support image input"):
        advice = "Set {table}.supports_images = false in config.toml, or choose another model."
        return Failure("bad_request", cause, said, advice=advice)
    if says(r"requires more (system|gpu) memory|memory layout cannot be allocated"):  # Ollama
        advice = "Set a smaller model_context_window in config.toml, or choose a smaller model."
        return Failure("unavailable", cause, said, advice=advice)
    if status in (503, 529) or re.search(OVERLOADED, words):
        return Failure("unavailable", cause, said, True, _wait_in(words), busy=True)
    if status in (408, 409) or status >= 500:
        return Failure("unavailable", cause, said, True, _wait_in(words))
    return Failure("bad_request", cause, said, parameter=parameter)


def _is_overflow(words: str) -> bool:
    if not re.search(EXCESS, words):
        return False
    if re.search(r"context (length|window|size)", words):
        return True
    if re.search(OTHER_EXCESS, words):
        return False
    of_tokens = "token" in words and not re.search(OUTPUT_LIMIT, words)
    return of_tokens or re.search(PROMPT, words) is not None


def _wait_in(words: str) -> float | None:
    """Reads a wait such as "try again in 1m30.5s" or "retry after 20 seconds"."""
    if not (wait := re.search(WAIT, words)):
        return None
    spans = re.findall(r"([0-9]+(?:\.[0-9]+)?) ?(ms|mil|[hms])", wait[1])
    return sum(float(number) * SECONDS_IN[unit] for number, unit in spans) or None


def _wait_s(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) / per_second
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
