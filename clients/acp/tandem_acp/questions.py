"""Puts approval requests and the model's questions to the person in the editor.

Both `ask_` functions return the answers by each question's id, or None if the editor cancelled.
"""

from typing import Any

import acp
from acp import schema as s

from tandem_acp.tool_calls import code_block, describe, short_title
from tandem_protocol.approvals import (
    ApprovalRequest,
    CommandApproval,
    Decision,
    UserInputRequest,
    UserQuestion,
)
from tandem_protocol.items import FileChange
from tandem_sdk import Transcript
from tandem_sdk.display import ESCALATION_WORDS, one_line, sender_label

Answers = dict[str, list[str]]

PERMISSION_OPTIONS: dict[Decision, s.PermissionOption] = {
    "accept": s.PermissionOption(option_id="accept", name="Allow once", kind="allow_once"),
    "acceptForSession": s.PermissionOption(
        option_id="acceptForSession", name="Always allow in this thread", kind="allow_always"
    ),
    "decline": s.PermissionOption(option_id="decline", name="Decline", kind="reject_once"),
}


def permission_options(request: ApprovalRequest) -> dict[Decision, s.PermissionOption]:
    return {
        key: each for key, each in PERMISSION_OPTIONS.items() if key in request.available_decisions
    }


def permission_request(request: ApprovalRequest, transcript: Transcript) -> dict[str, Any]:
    """Returns the fields of a tool call that shows all that is asked, however long."""
    fields: dict[str, Any] = {"kind": "other", "title": "Make this change", "content": []}
    facts = {"Reason": request.reason, "Sender": sender_label(request.sender)}
    if isinstance(request, CommandApproval):
        doing = (
            f"Call {request.tool}"
            if request.tool
            else f"Run{ESCALATION_WORDS[request.full_escalation]}"
        )
        facts["Folder"] = request.cwd
        fields = {
            "kind": "other" if request.tool else "execute",
            "title": short_title(f"{doing}: {request.command}"),
            "content": [code_block(request.command, "" if request.tool else "sh")],
            "raw_input": {"command": request.command, "cwd": request.cwd},
        }
    elif isinstance(item := transcript.item(request.item_id), FileChange):
        fields = describe(item, running=True)
    facts["Always"] = request.grant
    lines = "\n".join(f"{name}: {one_line(fact)}" for name, fact in facts.items() if fact)
    return fields | {
        # A subagent's call has no item in this thread, and so stands by itself.
        "tool_call_id": str(request.request_id) if request.subagent else request.item_id,
        "status": "pending",
        "content": [*fields["content"], code_block(lines)],
    }


async def ask_in_form(editor: acp.Client, request: UserInputRequest) -> Answers | None:
    """Shows one form, in which each question has its choices and a field for free text."""
    fields = {name: field for each in request.questions for name, field in _fields(each).items()}
    form = s.ElicitationFormSessionMode(
        session_id=request.thread_id,
        tool_call_id=request.item_id,
        requested_schema=s.ElicitationSchema(properties=fields),
    )
    reply = await editor.create_elicitation(message="The model asks you.", mode=form)
    if not isinstance(reply, s.AcceptElicitationResponse):
        return {} if isinstance(reply, s.DeclineElicitationResponse) else None
    content = reply.model_dump()["content"] or {}
    return {
        each.id: [text for name in _fields(each) for text in _texts(content.get(name))]
        for each in request.questions
    }


def _fields(question: UserQuestion) -> dict[str, Any]:
    title = question.question
    if not question.options:
        return {question.id: s.ElicitationStringPropertySchema(title=title)}
    options = [
        s.EnumOption(const=each.label, title=each.label, description=each.description or None)
        for each in question.options
    ]
    several = s.TitledMultiSelectItems(any_of=options)
    return {
        question.id: s.ElicitationMultiSelectPropertySchema(title=title, items=several)
        if question.multi_select
        else s.ElicitationStringPropertySchema(title=title, one_of=options),
        f"{question.id}_other": s.ElicitationStringPropertySchema(title="Your own answer"),
    }


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


async def ask_as_permissions(editor: acp.Client, request: UserInputRequest) -> Answers | None:
    """Asks one question at a time in an editor without forms, which can only pick one button."""
    answers: Answers = {}
    for question in request.questions:
        choices = {str(n): each for n, each in enumerate(question.options or (), 1)}
        buttons = [
            s.PermissionOption(option_id=key, name=each.label, kind="allow_once")
            for key, each in choices.items()
        ]
        buttons.append(s.PermissionOption(option_id="skip", name="Skip", kind="reject_once"))
        details = [f"{c.label}: {c.description}" for c in choices.values() if c.description]
        call = s.ToolCallUpdate(
            tool_call_id=request.item_id,
            title=question.question,
            content=[
                s.ContentToolCallContent(content=s.TextContentBlock(text=line)) for line in details
            ],
        )
        reply = await editor.request_permission(
            session_id=request.thread_id, tool_call=call, options=buttons
        )
        if not isinstance(reply.outcome, s.AllowedOutcome):
            return None
        if chosen := choices.get(reply.outcome.option_id):
            answers[question.id] = [chosen.label]
    return answers
