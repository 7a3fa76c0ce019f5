"""What requests look like over a long thread, and as its model changes."""

import base64
import socket
from itertools import pairwise

import pytest

from support.bodies import assert_extends, check_types
from support.prompts import blocks
from tandem_protocol.items import ImageInput, TextInput
from tandem_protocol.methods.threads import ThreadRead
from tandem_protocol.methods.turns import ThreadCompact
from tandem_sdk.testing.model import call, calls, http_error, patch, raw_call, shell, text

WIRE_APIS = ("responses", "chat", "anthropic")
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(30)).decode()


def providers(model):
    return (
        "".join(
            f'[model_providers.{name}]\nbase_url = "{model.base_url}"\nwire_api = "{name}"\n'
            for name in WIRE_APIS[:2]
        )
        + f'[model_providers.claude]\nbase_url = "{model.base_url}"\nwire_api = "anthropic"\n'
    )


def read():
    return call("read_file", path="README.md")


async def test_each_request_extends_the_one_before_across_a_restart(tandem, model, project):
    (project / "AGENTS.md").write_text("Be brief.")
    human = await tandem.client()
    ids = {wire_api: (await human.start_thread(project)).id for wire_api in WIRE_APIS}
    for number in range(5):
        if number == 3:
            human = await tandem.restart()
        for wire_api, thread_id in ids.items():
            tandem.configure(wire_api=wire_api)
            name = f"{wire_api}{number}.txt"
            model.queue(
                read().thinking("Look first.").saying("Reading ", "é\u2028."),
                patch(f"*** Add File: {name}\n+one"),
                calls(shell(f"cat {name}"), read()).with_call_id("same"),
                raw_call("edit_file", '{"path": '),
                call("update_plan", plan=[{"step": name, "status": "completed"}]),
                text("Done.").thinking("Enough."),
            )
            turn = await (await human.resume_thread(thread_id)).run(f"Turn {number}")
            assert turn.answer == "Done."
    for wire_api in WIRE_APIS:
        requests = [each for each in model.requests if each.wire_api == wire_api]
        assert len(requests) == 30
        for pair in pairwise(requests):
            assert_extends(*pair)
        for request in requests:
            check_types(request)


async def test_reasoning_goes_only_to_the_model_that_made_it(tandem, model, project):
    tandem.configure(providers(model))
    thread = await (await tandem.client()).start_thread(project)
    model.queue(read().thinking("First thought."), text("One."))
    await thread.run("one", model_provider="responses")
    model.queue(read().thinking("Second thought."), text("Two."))
    await thread.run("two", model_provider="claude")
    thread = await (await tandem.restart()).resume_thread(thread.id)

    async def seals(**choices):
        assert (await thread.run("more", **choices)).status == "completed"
        request = model.requests[-1]
        check_types(request)
        assert len(request.tool_outputs) == 2
        return request.count('"sealed-1"'), request.count('"sealed-3"')

    assert await seals(model_provider="responses") == (1, 0)
    assert await seals(model_provider="claude") == (0, 1)
    for choices in ({"model_provider": "chat"}, {"model_provider": "responses", "model": "other"}):
        assert await seals(**choices) == (0, 0)
        assert not model.requests[-1].count(" thought.")

    refusal = {"code": "invalid_encrypted_content", "message": "encrypted content is invalid"}
    model.queue(http_error(400, body={"error": refusal}))
    assert await seals(model_provider="responses") == (0, 0)


async def test_images_are_dropped_only_if_they_are_what_was_refused(thread, model):
    def refusal(message):
        return http_error(400, body={"error": {"message": message}})

    model.queue(refusal("Model llama-vision is not loaded"))
    turn = await thread.run("no picture here")
    assert (turn.status, turn.warnings) == ("failed", [])

    picture = [TextInput(text="Look"), ImageInput(url=f"data:image/png;base64,{PNG}")]
    model.queue(refusal("This deployment is not provisioned"))
    assert (await thread.run(picture)).status == "failed"
    model.queue(refusal("This model does not support image input"))
    assert (await thread.run("Again")).status == "completed"
    assert [each.count(PNG) for each in model.requests] == [0, 1, 1, 0]


async def test_fallbacks_are_announced_and_usage_is_priced(tandem, model, project):
    tandem.configure(
        'model_fallbacks = ["scripted", "second", { model = "lost", model_provider = "nowhere" },'
        ' { model = "third", model_provider = "chat" }]\n'
        f"{providers(model)}[model_prices.third]\ninput = 2\ncached_input = 0.5\noutput = 10\n",
        provider="request_max_retries = 0",
    )
    human = await tandem.client()
    thread = await human.start_thread(project)
    model.queue(
        http_error(429),
        http_error(503),
        read().with_usage(1000, 100),
        text("Done.").with_usage(3000, 200, cached=1000),
    )
    turn = await thread.run("Go")
    assert [each.body["model"] for each in model.requests] == ["scripted", "second", *["third"] * 2]
    for warning, words in zip(turn.warnings, ("to second", "to lost", "to third"), strict=True):
        assert words in warning
    usage = turn.usage
    assert (usage.input_tokens, usage.cached_input_tokens, usage.output_tokens) == (4000, 1000, 300)
    assert usage.cost_usd == pytest.approx((3000 * 2 + 1000 * 0.5 + 300 * 10) / 1e6)

    turn = await thread.run("Next")
    assert model.requests[-1].body["model"] == "scripted" and turn.usage.cost_usd is None
    total = (await human.call(ThreadRead(thread_id=thread.id))).thread.token_usage.total
    assert (total.input_tokens, total.cost_usd) == (4100, usage.cost_usd)

    model.queue(http_error(401))
    assert (await thread.run("A bad key is no outage")).error.codex_error_info == "unauthorized"

    model.queue(http_error(429), text("SUMMARY"))
    turn = await thread.finish((await human.call(ThreadCompact(thread_id=thread.id))).turn.id)
    assert turn.status == "completed" and "to second" in turn.warnings[0]
    await thread.run("After")
    assert "SUMMARY" in blocks(model.requests[-1], "summary")[0]


async def test_a_server_that_is_not_running_is_said_to_refuse_the_connection(human, project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        off = {"base_url": f"http://{address}/v1", "request_max_retries": 0}
        config = {"model_provider": "off", "model": "m", "model_providers": {"off": off}}
        turn = await (await human.start_thread(project, config=config)).run("Hi")
    assert f"{address}: Connection refused" in turn.error.message
    assert "ssl" not in turn.error.message
