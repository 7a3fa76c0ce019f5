"""Judges whether a model's reply is whole, or was cut off, refused or left empty.

A reply may also hold a tool call written as text, where it cannot run. Open models do that when
their server does not parse their format. An answer may quote a call too, so its place counts: a
real call opens or ends the reply, and nothing presents it as an example.
"""

import re
from collections.abc import Collection

from msgspec import Struct

from tandem_protocol.vocabulary import StopCause
from tandem_server.agent.aliases import own_name
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import Text, ToolCall
from tandem_server.core.errors import TurnStopped
from tandem_server.models.events import Finished

# How often in a row the model is asked again, by what the turn would fail of.
MAX_RETRIES: dict[StopCause, int] = {"refusal": 0, "badReply": 3, "outputLimit": 5}
ADVICE: dict[StopCause, str] = {
    "refusal": "Rephrase the request, or try another model.",
    "badReply": "Try another model, or check that its server supports tool calls.",
    "outputLimit": "Raise model_max_output_tokens, or ask for less at a time.",
}
CUT_OFF = "The reply was cut off at the output limit"
QUOTED_END_CHARS = 120

NAME = r"[\w.:-]{1,80}"
# Markup that models have for calls alone, with the start of what it holds.
MARKUP = re.compile(
    # Hermes, Qwen, GLM, Granite, Phi, Seed, Gemma and others that wrap JSON or a name in a tag.
    r"<\|?(?:\w{1,20}:)?(?:tool_calls?|tool_use|function_calls?|functioncall|tool_call_start)\|?>"
    rf"\s{{0,20}}(?:[{{\[]|<[\w\uff5c]|{NAME}\s{{0,20}}[<({{])"
    # Qwen3-Coder and Llama; then MiniMax, DeepSeek's DSML and Claude's XML.
    rf"|<function={NAME}[>{{]|<\S{{0,20}}invoke name=\"{NAME}\""
    # Mistral, LM Studio, Phi-4 mini and Llama's built-in tools.
    rf"|(?:\[TOOL_CALLS\]|\[TOOL_REQUEST\]|<\|python_tag\|>)\s{{0,20}}(?:[{{\[]|{NAME}[{{\[(])"
    r"|functools\[\{"
    # Kimi, DeepSeek and gpt-oss.
    r"|<[|\uff5c]tool[_▁]calls?[_▁](?:section_)?begin[|\uff5c]>[<\w]"
    rf"|(?:<\|\w{{1,20}}\|>|assistant|commentary |analysis ){{1,6}} ?to=functions\.{NAME}",
    re.IGNORECASE,
)
CLOSING_TAG = re.compile(r"</|end[|\uff5c]>|call\|>|\[END_|[}\]] *\n\s*\w")
JSON_NAME = re.compile(rf'"name": ?"({NAME})"')
CALL_ENDINGS = (">", "}", "]", ")", "*** End Patch")
# A code span, a quoted line or an indented one.
QUOTED = re.compile(r"`[^`\n]*`|^ {0,3}>.*|(?<=\n\n) {4}.*", re.MULTILINE)
INTENT = re.compile(
    r"\b(?:I['\u2019]ll|I will|I need to|I['\u2019a ]{1,2}m going to|let me|let['\u2019]s"
    r"|we(?:['\u2019]ll| will| need to))\b",
    re.IGNORECASE,
)
EXAMPLE = re.compile(
    r"\b(?:for (?:example|instance)|an example|example:|e\.g\.|such as|like (?:this|so)|looks? like"
    r"|(?:format|syntax|shape) is|would (?:be|send|write)|emits)",
    re.IGNORECASE,
)
LEAD_IN_CHARS = 200


class Flaw(Struct, frozen=True):
    """What is wrong with a reply."""

    cause: StopCause
    # For people: a sentence without its full stop.
    problem: str
    # For the model, ahead of its next request.
    note: str = ""
    # The reply is good as far as it goes. Any other stays out of the history.
    partial: bool = False
    # The cut replies that it continues are of no use either.
    restarts: bool = False


def flaw_of(turn: Turn, reply: Finished, lead: str) -> Flaw | None:
    """Returns what is wrong with a reply, if anything.

    `lead` is the text of the cut replies that it continues.
    """
    text = "".join(part.text for part in reply.parts if isinstance(part, Text))
    has_calls = any(isinstance(part, ToolCall) for part in reply.parts)
    detail = f": {reply.detail}" if reply.detail else ""
    match reply.stop:
        case "refusal":
            return Flaw("refusal", f"The model or its provider refused to go on{detail}")
        case "malformed":
            note = "Your last reply held a malformed tool call, so nothing ran. Send it again."
            return Flaw("badReply", f"The model's reply was malformed{detail}", note)
        case "window":
            return Flaw("outputLimit", "The reply was cut off at the end of the context window")
        case "length" if has_calls:  # Each call's result says that it did not run.
            return Flaw("outputLimit", CUT_OFF, partial=True)
        case "length" | "paused" if not has_calls:
            problem = CUT_OFF if reply.stop == "length" else "The provider paused the reply"
            return Flaw("outputLimit", problem, _go_on(text), partial=bool(text.strip()))
    if has_calls:
        return None
    if not text.strip():
        note = "Your last reply was empty. Go on with the work, or give your final answer."
        return Flaw("badReply", "The model's reply was empty", note)
    # An answer in a sender's schema may be any JSON.
    shaped = turn.state.request is not None and turn.state.request.output_schema is not None
    tools = () if shaped else turn.tools.keys()
    if writes_call(text, tools) or (lead and writes_call(lead + text, tools)):
        note = (
            "Your last reply was dropped: it had a tool call written as text, so nothing ran. "
            "Make it as a real tool call. If you only meant to quote one, put it in a code block "
            "and explain it below that."
        )
        return Flaw("badReply", "The model wrote a tool call as text", note, restarts=True)
    return None


def _go_on(text: str) -> str:
    if not text.strip():
        return "Your last reply was cut off before it said anything. Think less, and act."
    return (
        "Your last reply was cut off. Continue exactly where it stopped, with no preface and "
        f"nothing repeated: the two are joined. It ended with:\n{text[-QUOTED_END_CHARS:]}"
    )


class Retries:
    """Counts the flawed replies in a row."""

    def __init__(self) -> None:
        self._causes: list[StopCause] = []

    def count(self, flaw: Flaw | None) -> None:
        """Raises TurnStopped once asking again has not helped."""
        if flaw is None:
            self._causes.clear()
            return
        self._causes.append(flaw.cause)
        if self._causes.count(flaw.cause) > MAX_RETRIES[flaw.cause]:
            tries = f" Gave up after {len(self._causes)} replies." if self._causes[1:] else ""
            raise TurnStopped(f"{flaw.problem}.{tries} {ADVICE[flaw.cause]}", flaw.cause)


def writes_call(text: str, tools: Collection[str]) -> bool:
    """Returns True if the text holds a tool call.

    Plain JSON and function syntax count only with the name of one of the `tools`.
    """
    text = text.rpartition("</think>")[2].strip()
    pieces = re.split(r"^ {0,3}(?:```|~~~).*\n?", text, flags=re.MULTILINE)
    if len(pieces) > 1 and (len(pieces) % 2 == 0 or not pieces[-1]):
        # The reply ends in a code block, which is a quotation unless the model says that it acts.
        *_, before, block = pieces[: len(pieces) // 2 * 2]
        block, before = block.strip(), before.strip()[-LEAD_IN_CHARS:]
        if MARKUP.match(block) or _bare_call(text, tools).match(block):
            return not before or bool(INTENT.search(before) and not EXAMPLE.search(before))
    # Code blocks that lie within the call, as a file's content may, leave its start in view.
    prose = QUOTED.sub("code", "code\n".join(pieces[::2])).rstrip()
    ends_in_call = text.endswith(CALL_ENDINGS)
    if found := MARKUP.search(prose):
        before = prose[: found.start()]
        unclosed = before.endswith("\n") and not CLOSING_TAG.search(prose, found.end())
        if not (ends_in_call or unclosed or not before or INTENT.search(before[-LEAD_IN_CHARS:])):
            return False
    elif not (ends_in_call and (found := _bare_call(text, tools).search(prose))):
        return False
    return not EXAMPLE.search(prose[: found.start()][-LEAD_IN_CHARS:])


def _bare_call(text: str, tools: Collection[str]) -> re.Pattern[str]:
    """Matches a call without markup: JSON, a function call, a tag named for the tool, a patch."""
    aliases = (name for name in JSON_NAME.findall(text) if own_name(name, tools) in tools)
    names = "|".join(map(re.escape, {*tools, *aliases}))
    name = rf"(?:functions\.|default_api\.)?(?:{names or '(?!)'})"
    named = rf'"(?:name|tool|tool_name|function|action)"\s*:\s*"{name}"'
    arguments = r'"(?:arguments|parameters|args|input|action_input)"\s*:\s*[{"]'
    # What may come first in the object: an id, a type, or wrappers as in OpenAI's API.
    opening = r'(?:<tools?>\s*)?(?:\[\s*)?\{\s*(?:"\w+"\s*:\s*(?:"[\w-]*"\s*,|\[?\s*\{)\s*){0,4}'
    return re.compile(
        rf"{opening}(?:{named}\s*,\s*{arguments}|{arguments}[^\n]{{0,2000}}?{named})"
        rf"|^(?:\[|print\()?{name}(?:\(\s*(?:\w+\s*=|\{{)|(?:\[ARGS\])? ?\{{\s*\")"
        rf"|^<{name}(?:>\s*[<{{]| \w+=)|^\*\*\* Begin Patch$",
        re.MULTILINE,
    )
