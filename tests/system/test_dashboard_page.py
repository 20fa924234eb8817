"""The dashboard in Chromium, against real swarms. Each swarm goes through many states, as starting one is slow."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from rich.console import Console

from swarm.errors import SwarmError
from swarm.runs.assembly import dashboard
from swarm.terminal.display import LineDisplay, TerminalSummary
from swarm.web.incident import name_duration
from swarm.web.run_summary import RunSummary
from tests.support.browser import DESKTOP, PHONE, check, driver, launch, new_page, resize
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.cli import Command, forked
from tests.support.dashboards import HOSTILE, dashboard_command, get, long_run, loss_at, samples, showing
from tests.support.netns import PUBLIC, internet
from tests.support.reference_trainer import GENTLE, make_settings
from tests.support.serving_swarm import Serving
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import Swarm, eventually

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.slow

RELEASES = Path(__file__).parents[1] / "compatibility" / "releases"


@pytest.fixture(scope="module")
def playwright():
    with driver() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def chromium(playwright):
    with launch(playwright) as chromium:
        yield chromium


@pytest.fixture
def page(chromium):
    with new_page(chromium) as page:
        yield page


def says(page, selector, *texts):
    for text in texts:
        expect(page.locator(selector)).to_contain_text(text)


def is_in_state(page, words):
    expect(page.locator("#state")).to_have_text(words)
    assert page.title().startswith(f"{words} · ")


def tile(page, label):
    return page.locator("#tiles .card").filter(has=page.get_by_text(label, exact=True)).locator(".value")


def incident(number):
    return f"#incidents [data-key='{number}']"


def state_of(page):
    return json.loads(get(f"{page.url}api/state")[1])


def kill_holder(run, replicas):
    """Kill a worker whose stage has this many, and return its last event."""
    held = [worker["blocks"] for worker in run.events.active()]
    victim = next(worker for worker in run.events.active() if held.count(worker["blocks"]) == replicas)
    os.kill(victim["pid"], signal.SIGKILL)
    run.events.wait("worker", worker=victim["worker"], state="lost")
    return victim


def blocks_of(worker):
    ((first, end),) = worker["blocks"]
    return f"blocks {first}-{end - 1}" if end > first + 1 else f"block {first}"


def replace_worker(run):
    name = run.fleet.add(host=HOSTILE)
    run.events.wait("worker", worker=name, state="active")
    return name


def lose_the_last_holder_before_any_checkpoint(page, run):
    run.events.wait("step", step=21)
    says(page, "#progress-text", "step 21 of")
    says(page, "#map", "would cost every step: there is no checkpoint", "would cost no steps")
    run.release(until=1)
    victim = kill_holder(run, replicas=1)
    says(page, incident(1), victim["worker"], blocks_of(victim), "There was no checkpoint; all 21 steps were lost")
    says(page, incident(1), "No replacement has come yet")
    assert not run.events.said("newest checkpoint")
    expect(tile(page, "Loss")).to_have_text("\N{EN DASH}")
    run.release(until=6)
    says(page, "#progress-text", "step 5 of")
    expect(page.locator("#loss-chart .mark.incident")).to_have_attribute("data-x", "21")
    says(page, incident(1), f"Its replacement is {replace_worker(run)}")


def lose_one_of_two_holders(page, run):
    run.release(until=31)
    says(page, "#progress-text", "step 30 of")
    is_in_state(page, "training")
    victim = kill_holder(run, replicas=2)
    run.release(until=71)
    says(page, incident(2), victim["worker"], f"It held {blocks_of(victim)}", "No steps were lost")
    says(page, incident(2), f"Its replacement is {replace_worker(run)}")
    assert victim["worker"] not in page.inner_text("#map")


def lose_the_last_holder_after_a_checkpoint(page, run):
    run.events.wait("checkpoint", step=40)
    says(page, "#map", "would cost 30 steps, back to the checkpoint")
    run.release(until=41)
    kill_holder(run, replicas=1)
    says(page, incident(3), "30 steps are being repeated, from the checkpoint of step 40")
    is_in_state(page, "repeating steps")
    expect(tile(page, "Loss")).to_have_text(f"{run.events.of('step', step=40)[-1]['loss']:.4f}")

    name = page.locator(f"{incident(3)} b")
    name.select_text()
    before = state_of(page)
    eventually(lambda: state_of(page)["lost_seconds"] > before["lost_seconds"])
    assert state_of(page)["incidents"][0]["seconds_lost"] > before["incidents"][0]["seconds_lost"]
    says(page, incident(3), "Time lost so far")
    check(page, "repeating")
    assert page.evaluate("getSelection().toString()") == name.inner_text()
    run.release(until=125)
    says(page, incident(3), "30 steps were lost and repeated")
    says(page, "#progress-text", "step 124 of")
    is_in_state(page, "training")


def test_a_run_through_three_kills_a_stop_and_a_resume_to_its_end(tmp_path, page):
    settings = make_settings(tmp_path, steps=130, batch_size=4, optimizer=GENTLE, checkpoint={"every": 40, "keep": 2})
    state = tmp_path / "state"
    lines = []
    terminal = LineDisplay(TerminalSummary(), lines.append)
    with Swarm(settings, [{"host": HOSTILE}] * 3, site=dashboard, hold_at=22, state=state, display=terminal) as run:
        listening = run.events.wait("listening")
        page.goto(listening["http"])
        lose_the_last_holder_before_any_checkpoint(page, run)
        lose_one_of_two_holders(page, run)
        lose_the_last_holder_after_a_checkpoint(page, run)
        says(page, "#workers", HOSTILE)
        for each in state_of(page)["incidents"]:
            assert f"incident {each['number']}: {each['headline']} {' '.join(each['details'])}" in "\n".join(lines)

        metrics = samples(listening["http"])
        steps = run.events.of("step")
        assert (metrics["swarm_step",], metrics["swarm_loss",]) == (124, steps[-1]["loss"])
        assert (metrics["swarm_workers_lost_total",], metrics["swarm_workers", "active"]) == (3, 2)
        assert metrics["swarm_tokens_total",] == sum(event["tokens"] for event in steps)
        assert 0 < metrics["swarm_model_flops_utilization",] < 1 < metrics["swarm_failure_lost_seconds_total",]
        assert any(key[0] == "swarm_worker_memory_used_bytes" and key[2] == HOSTILE for key in metrics)
        run.coordinator.stop()
        run.finish()
    is_in_state(page, "stopped")
    expect(tile(page, "Newest checkpoint")).to_have_text("step 124")
    assert "left" not in page.inner_text("#progress-text")

    terminal = LineDisplay(TerminalSummary(), lines.append)
    with Swarm(settings, 2, site=dashboard, hold_at=126, state=state, display=terminal) as run:
        says(page, "#log", "resumed after step 124, with no steps to repeat")  # The same tab finds it again.
        console = Console(width=500, record=True)
        console.print(terminal.panel())
        assert "3 incident(s); 51 step(s)" in console.export_text()
        is_in_state(page, "training")
        expect(page.locator("#workers .pill.active")).to_have_count(2)
        run.release()
        run.finish()
    is_in_state(page, "done")
    expect(page.locator("#incidents li")).to_have_count(3)
    assert not any(listening["http_token"] in path.read_text() for path in (tmp_path / "out").rglob("*.json*"))

    with dashboard_command(settings["output"]) as url:
        page.goto(url)
        is_in_state(page, "done")
        expect(page.locator("#workers .pill")).to_have_text(["ended", "ended"])
        assert "busy" not in page.inner_text("#workers")
        stored = sorted((tmp_path / "out/checkpoints").iterdir(), reverse=True)
        expect(page.locator("#checkpoints code")).to_have_text(list(map(str, stored)))
        assert len(stored) == page.locator("#loss-chart .mark.checkpoint").count() == 2
        says(page, "#incidents", "all 21 steps were lost", "No steps were lost", "30 steps were lost and repeated")
        says(page, "#tiles", "and 51 steps")
        check(page, "done")


def test_a_run_on_s3_shows_its_scalars_samples_experts_and_best(tmp_path, page, s3_url):
    changes = {"steps": 6, "stages": 1, "batch_size": 4, "output": s3_url, "optimizer": GENTLE}
    settings = make_settings(tmp_path, "mixtral", {"vocab_size": VOCABULARY}, **changes)
    byte_tokenizer().save_pretrained(settings["model"])
    settings["eval"] = {"path": settings["data"]["path"], "every": 3, "prompts": HOSTILE, "max_completion_length": 4}
    settings["eval"]["max_sequences"] = 4
    settings["checkpoint"] = {"keep_best": True}
    with Swarm(settings, 1, site=dashboard, hold_at=5) as run:
        page.goto(run.events.wait("listening")["http"])
        run.events.wait("eval")
        says(page, "#samples", HOSTILE)
        says(page, "#checkpoints", "best")
        says(page, "#scalars", "expert_imbalance")
        says(page, "#experts", "times an even share")
        check(page, "features")
        run.release()
        run.finish()
    with dashboard_command(s3_url) as url:
        page.goto(url)
        is_in_state(page, "done")
        says(page, "#checkpoints", run.events.of("checkpoint")[-1]["path"])
        says(page, "#samples-step", "after step 6")
        says(page, "#workers", "ended")


def test_a_device_groups_run_that_fails_says_why(tmp_path, page):
    settings = make_settings(tmp_path, stages=1, steps=100, batch_size=2, optimizer=GENTLE | {"lr": 1e30})
    with Swarm(settings, [{"parallel": {"tensor": 2}}], site=dashboard, hold_at=1) as run:
        page.goto(run.events.wait("listening")["http"])
        run.events.wait("worker", state="active")
        says(page, "#map", "tensor=2")
        says(page, "#tiles", "2 devices")
        run.release()
        with pytest.raises(SwarmError, match="not finite") as failure:
            run.finish()
    is_in_state(page, "failed")
    says(page, "#banner", str(failure.value))
    says(page, incident(1), "The run failed", "No steps were lost: the newest checkpoint has them all")
    assert "left" not in page.inner_text("#progress-text")
    check(page, "failed")


def test_each_releases_output_opens(page):
    outputs = sorted(RELEASES.glob("*/runs/lora"))
    assert outputs
    for output in outputs:
        with dashboard_command(output) as url:
            page.goto(url)
            is_in_state(page, "done")
            says(page, "#checkpoints", str(output / "checkpoints"))
            says(page, "#loss-chart", "step 3 · loss")


def test_a_long_run_can_be_read_step_by_step_and_goes_grey_when_its_server_does(page):
    summary = RunSummary()
    for event in long_run(steps=20_000, incidents=200, workers=64, now=time.time()):
        summary.add(event)
    with showing(summary) as url:
        page.goto(url)
        says(page, "#incident-count", "3 of 200")
        says(page, "#map", "Losing a worker's node now would cost 2 steps, back to the backup")
        says(page, "#map", "Losing a worker now would cost no steps: the backup has them all", "there is no checkpoint")
        seconds = [0, 9.9, 89, 100, 5400, 170_000, 200_000, 10**7]
        durations = page.evaluate("async (all) => all.map((await import('./page.js')).duration)", seconds)
        assert durations == list(map(name_duration, seconds))
        for selector in ("#model", "#incidents", "#samples dd", "#scalars"):
            says(page, selector, HOSTILE)
        assert get(f"{url}/api/state?first=x")[0] == get(f"{url}/api/state?wait=999")[0] == 400

        chart = page.locator("#loss-chart svg")
        readout = page.locator("#loss-chart .readout")
        chart.hover()
        expect(readout).to_have_text(re.compile(r"step (9|10),\d+ · loss [\d.]+ \(mean of up to 32\)"))
        box = chart.bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2 + 20, box["y"] + 100)
        page.mouse.up()
        says(page, "#window", re.compile(r"steps (9|10),\d+ to (9|10),\d+"))
        page.mouse.move(0, 0)
        chart.press("0")
        says(page, "#window", "steps 0 to 20,000")

        page.locator("#zoom-reset").focus()
        page.keyboard.press("Tab")
        expect(chart).to_be_focused()
        for key in ("End", *"+++++"):
            page.keyboard.press(key)
        expect(readout).to_have_text(f"step 20,000 · loss {loss_at(20_000)}")
        page.keyboard.press("ArrowLeft")
        says(page, "#loss-chart .readout", f"step 19,999 · loss {loss_at(19_999)} · incident 200")
        expect(chart).to_have_attribute("aria-valuetext", readout.inner_text())

        page.locator("#scalars button").last.press("Enter")
        says(page, "#scalar-chart figcaption", HOSTILE)
        check(page, "long")
        page.press("#more-incidents", "Enter")
        expect(page.locator("#incidents li")).to_have_count(53)
        page.press("#more-workers", "Enter")
        expect(page.locator("#workers .pill.active")).to_have_count(64)
    is_in_state(page, "no answer")
    assert not page.locator(".active").count() and "left" not in page.inner_text("#progress-text")


def save_chat_model(folder):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    return save_tiny_model(folder, **sizes)


class Chat:
    """The chat box. Its requests get a `length` for the reply, as a random model would stop anywhere."""

    def __init__(self, page):
        self.page = page
        self.length = 4
        self.sent = []
        self.last_reply = page.locator("#turns .assistant").last
        page.route("**/chat/completions", self._pass_on)

    def _pass_on(self, route):
        body = route.request.post_data_json
        self.sent.append([message["content"] for message in body["messages"]])
        route.continue_(post_data=json.dumps(body | {"ignore_eos": True, "max_tokens": self.length}))

    def say(self, text):
        self.page.fill("#message", text)
        self.page.keyboard.press("Enter")

    def finish(self, text):
        self.say(text)
        expect(self.page.locator("#turns .user").last).to_have_text(text)
        expect(self.page.locator("#stop")).to_be_hidden()

    def await_more_text(self):
        text = self.last_reply.locator(".text")
        before = text.text_content()
        eventually(lambda: len(text.text_content()) > len(before) + 2)

    def shows_error(self, text):
        error = self.last_reply.locator(".error")
        expect(error).to_contain_text(text)
        expect(error).to_be_in_viewport(ratio=0.99)
        expect(self.page.locator("#turns .user").last).to_be_in_viewport()


def give_the_token_on_a_phone(page, chat, listening):
    says(page, "#chat #token-hint", "needs the swarm's token", f"cat {listening['state']}/http.token")
    check(page, "needs-token")
    resize(page, PHONE)
    page.fill("#message", "<b>hello</b>")
    page.evaluate("scrollBy(0, document.getElementById('message').getBoundingClientRect().top)")
    expect(page.locator("#token")).not_to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.locator("#token")).to_be_focused()
    expect(page.locator("#token")).to_be_in_viewport(ratio=0.99)
    page.keyboard.type("wrong\n")
    says(page, "#token-error", "That token is not right")
    page.keyboard.insert_text(Path(listening["state"], "http.token").read_text().strip())
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_be_focused()
    expect(page.locator("#message")).to_have_value("<b>hello</b>")
    assert page.is_hidden("#login") and not chat.sent
    chat.finish("<b>hello</b>")
    assert not page.locator("#turns b, #turns .error").count()


def interrupt_a_reply(page, chat):
    for number in range(3):
        chat.finish(f"{number} {'word ' * 50}end")
    chat.length = 2000
    chat.say("Tell a story.")
    chat.await_more_text()
    assert page.evaluate("turns.scrollTop") > 0
    page.evaluate("turns.scrollTop = 0")
    chat.length = 4
    chat.say("Go on.")
    says(page, "#chat-status", "Go on.", "will be sent when the reply ends")
    page.keyboard.type("Half a tho")
    chat.await_more_text()
    assert page.evaluate("turns.scrollTop") == 0 and chat.sent[-1][-1] == "Tell a story."

    page.press("#stop", "Enter")
    expect(page.locator("#turns .user").last).to_have_text("Go on.")
    says(page, "#turns .assistant:nth-last-child(3)", "Stopped.")
    says(page, "#turns .assistant:last-child", "reached the length limit")
    partial = page.text_content("#turns .assistant:nth-last-child(3) .text")
    assert chat.sent[-1][-3:] == ["Tell a story.", partial, "Go on."]
    expect(page.locator("#message")).to_have_value("Half a tho")
    expect(page.locator("#message")).to_be_focused()


def fail_with_a_message_queued(page, chat):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    chat.say("First.")
    chat.say("Second.")
    says(page, "#chat-status", "Second.")
    eventually(lambda: page.is_visible("#stop") and held)
    held[0].abort()
    chat.shows_error("does not answer")
    expect(page.locator("#message")).to_have_value("First. Second.")
    expect(page.locator("#chat-status")).to_be_empty()
    page.fill("#message", "")


def test_a_served_models_token_chat_waits_keys_and_incidents(tmp_path, page):
    workers = [{"max_blocks": 2, "delay": 0.01}] * 2
    with Serving(save_chat_model(tmp_path / "model"), tmp_path, workers, api={}) as serving:
        listening = serving.events.wait("listening")
        chat = Chat(page)
        page.goto(listening["http"])
        give_the_token_on_a_phone(page, chat, listening)
        interrupt_a_reply(page, chat)
        fail_with_a_message_queued(page, chat)

        conversation = page.text_content("#turns")
        page.evaluate("sessionStorage.removeItem('token')")
        page.reload()
        expect(page.locator("#login")).to_be_visible()
        assert page.text_content("#turns") == conversation
        page.evaluate("window.isSameDocument = true")
        created = forked("key", "create", "alice", "--state", listening["state"], "--json")
        assert created.returncode == 0, created.stderr
        for token in (json.loads(created.stdout)["key"], listening["http_token"]):
            page.goto(f"{listening['http']}/#token={token}")
            eventually(lambda token=token: page.evaluate("sessionStorage.token") == token)
            assert page.evaluate("[location.hash, window.isSameDocument]") == ["", True] and page.is_hidden("#login")
            chat.finish("Again.")
        expect(page.locator("#keys [data-key=alice] td")).to_have_text(["alice", "1", "0", re.compile(r"[1-9]"), "4"])
        for label in ("To the first token", "Between tokens"):
            expect(tile(page, label)).to_have_text(re.compile(r"\d m?s"))
        says(page, "#between-tokens-chart .readout", "mean")

        for width in (PHONE, DESKTOP):
            resize(page, width)
            chat.say("word " * 9000)
            chat.shows_error("maximum context length")
        chat.finish("Short.")
        assert chat.sent[-1][-3] == "Again."

        victim = serving.events.active()[0]
        serving.signal(victim["worker"])
        says(page, incident(1), victim["worker"], blocks_of(victim), "No request can be answered")
        says(page, "#map .missing", "no worker")
        check(page, "serving")
        says(page, incident(1), f"Its replacement is {serving.add(max_blocks=2)}", "Requests had to wait")
        serving.coordinator.stop()
        is_in_state(page, "stopped")
    chat.say("Anybody there?")
    chat.shows_error("The swarm does not answer")

    delta = {"choices": [{"delta": {"content": HOSTILE, "reasoning_content": HOSTILE}}]}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": HOSTILE}]}))
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(delta)}\n\n"))
    chat.say("And a reply that is markup, and ends early?")
    chat.shows_error("The reply was cut off")
    assert chat.last_reply.locator(".text").text_content() == HOSTILE and not page.locator("img").count()
    assert chat.last_reply.locator(".reasoning").text_content() == f"Reasoning: {HOSTILE}"


def test_the_https_page_from_behind_another_router(tmp_path, playwright):
    arguments = ["serve", save_chat_model(tmp_path / "model"), "--workers", 0, "--state", tmp_path / "state"]
    arguments += ["--listen", f"{PUBLIC}:7000"]
    with (
        internet("home") as net,
        Command(*arguments, prefix=net.inside("public")) as serving,
        launch(playwright, net.inside("home"), tmp_path) as chromium,
    ):
        listening = serving.events.wait("listening")
        assert listening["https"].startswith(f"https://{PUBLIC}:")
        with new_page(chromium) as page, pytest.raises(sync_api.Error, match="ERR_CERT_AUTHORITY_INVALID"):
            page.goto(listening["https"])
        with new_page(chromium, ignore_https_errors=True) as page:
            page.goto(f"{listening['https']}/#token=wrong")
            is_in_state(page, "locked")
            says(page, "#login", "cat FOLDER/http.token", "That token is not right")
            assert page.is_hidden("#main") and str(tmp_path) not in page.content() and "#" not in page.url
            check(page, "locked")
            page.fill("#token", listening["http_token"])
            page.keyboard.press("Enter")
            says(page, "#map .missing", "no worker")
            assert page.is_hidden("#login") and page.is_visible("#chat")
            serving.process.send_signal(signal.SIGTERM)
            is_in_state(page, "stopped")
