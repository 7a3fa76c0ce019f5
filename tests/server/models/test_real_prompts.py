"""The whole prompt reaches a real server, and a real chat template takes it."""

import json

import pytest
from msgspec.structs import replace

from support.local_models import MARKS, count_tokens, llama_server, ollama, post
from tandem_protocol.methods.turns import ThreadCompact
from tandem_sdk.testing.model import call, calls, shell, text
from tandem_server.core.conversation import Exchange, Message, Prompt, ToolCall, ToolResult
from tandem_server.models.errors import ModelError
from tandem_server.models.request import encode_request

pytestmark = MARKS

TEMPLATES = [
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "unsloth-mistral-Devstral-Small-2507",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
]


def task(lines):
    rows = (f"Shelf {number} holds apples and pears." for number in range(lines))
    return "\n".join(["FIRST LINE", *rows, "LAST LINE"])


def choose(tandem, provider, url, more=""):
    tandem.home.config.write_text(
        f'model = "smol"\nmodel_provider = "{provider}"\nmodel_max_output_tokens = 4\n{more}\n'
        f'[model_providers.{provider}]\nbase_url = "{url}"\nstream_idle_timeout_ms = 900000\n'
    )


async def first_request(tandem, name, render):
    """Holds the server's own count of a long first prompt against a tokenizer's."""
    thread_id = (await tandem.cli("exec", "--json", task(260))).events[0]["thread_id"]
    counted = tandem.records(thread_id, "model_replied")[0]["usage"]["input"]
    prompt = await render(json.loads((await tandem.cli("trace", thread_id, "--step", 1)).stdout))
    sent = await count_tokens(prompt)
    print(f"\n{name}: {sent} tokens sent, {counted} read")
    assert task(260) in prompt
    assert counted == sent > 4096

    too_long = await tandem.cli("exec", task(900))

    assert too_long.code == 1 and "context window" in too_long.stderr, too_long.stderr


async def test_ollama_reads_the_whole_prompt_under_any_config(tandem, tmp_path):
    async with ollama(tmp_path) as origin:

        async def render(body):
            only = {"stream": False, "_debug_render_only": True}
            answer = await post(f"{origin}/api/chat", body | only)
            return answer["_debug_info"]["rendered_template"]

        choose(tandem, "ollama", origin)
        await first_request(tandem, "Ollama", render)
        choose(tandem, "mine", f"{origin}/v1", "model_context_window = 64000")
        await first_request(tandem, "Ollama by its /v1 URL", render)


async def test_an_ollama_that_was_not_recognised_is_caught_cutting(tandem, tmp_path):
    async with ollama(tmp_path, "127.0.0.2") as origin:  # Tandem takes this address for a far one.
        choose(tandem, "mine", f"{origin}/v1")

        ran = await tandem.cli("exec", task(900))

    assert ran.code == 1 and 'set wire_api = "ollama"' in ran.stderr, ran.stderr


async def test_llama_server_reads_the_whole_prompt(tandem):
    async with llama_server() as origin:

        async def render(body):
            return (await post(f"{origin}/apply-template", body))["prompt"]

        choose(tandem, "llamacpp", origin)
        await first_request(tandem, "llama-server", render)


@pytest.mark.parametrize("template", TEMPLATES)
async def test_an_eventful_thread_renders(tandem, model, project, template):
    (project / "api").mkdir()
    (project / "api/AGENTS.md").write_text("NESTED RULE\n")
    (project / "api/x.py").write_text("FILE_TEXT = 1\n")
    tandem.configure(wire_api="chat")
    thread = await (await tandem.client()).start_thread(project, model=template)
    both = calls(call("read_file", path="api/x.py"), shell("echo SHELL $((6 * 7))"))
    model.queue(both.saying("Looking.").held(), shell("true"), stuck := text("Hm").held())
    turn = await thread.start_turn("FIRST TASK")
    await both.reached()
    await thread.steer(turn.id, "A STEER")
    both.release()
    await stuck.reached()
    await thread.interrupt(turn.id)
    model.queue(text("Done."), text("THE SUMMARY"))
    await thread.run("AFTER INTERRUPT")
    compaction = await thread.client.call(ThreadCompact(thread_id=thread.id))
    await thread.finish(compaction.turn.id)
    await thread.run("LAST TASK")

    async with llama_server(template) as origin:
        url = f"{origin}/apply-template"
        prompts = [(await post(url, each.body))["prompt"] for each in model.requests]

    print(f"\n{template}: {len(prompts)} requests rendered")
    before = "FIRST TASK", "FILE_TEXT", "SHELL 42", "NESTED RULE", "A STEER", "AFTER INTERRUPT"
    assert [each for each in before if each not in prompts[-2]] == []
    assert "THE SUMMARY" in prompts[-1] and "LAST TASK" in prompts[-1]


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (TEMPLATES[0], {"alternate"}),
        (TEMPLATES[1], {"alternate"}),
        (TEMPLATES[-1], {"single_calls"}),
    ],
)
async def test_a_templates_rules_are_learned_when_the_name_does_not_tell(line, template, learned):
    made = tuple(ToolCall(id=each, name="f", arguments="{}") for each in ("a", "b"))
    history = [Message("Hi"), Exchange(made, (ToolResult(text="ok"),) * 2), Message("Stop")]
    async with llama_server(template) as origin:
        line.settings["base_url"], line.config["model_max_output_tokens"] = f"{origin}/v1", 2
        target, reply = await line.target(), None
        while reply is None:
            body = encode_request(target.choice, Prompt("Be brief.", [], history, "k"))
            try:
                *_, reply = [event async for event in line.client.stream(target, body)]
            except ModelError as error:
                assert error.adjusted, error
                target = replace(target, choice=error.adjusted)

    assert reply.usage.input and learned <= target.choice.options.keys()
