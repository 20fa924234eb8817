"""A served model on real Ray actors against local `transformers`, taking turns, with one thread in every process.

python -m benchmarks.serve_faults [tuning] [idle] [kill] [freeze] [slow]
"""

import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

import peft
import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM

from benchmarks.common import Command, report
from benchmarks.train_faults import at_a_third
from swarm import DistributedModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = 30
PROMPT = 64
NEW = 64
ROUNDS = 7


@contextmanager
def serving(workers, *more, blocks=BLOCKS // 2, threads=1):
    options = "--workers", workers, "--max-blocks", blocks, "--threads", threads, *more
    with tempfile.TemporaryDirectory() as state, Command("serve", MODEL, *options, "--state", state) as command:
        command.listening = command.until("listening")
        command.invite = command.listening["connect"]
        command.until("ready")
        yield command


def connect(command, **options):
    return DistributedModelForCausalLM.from_pretrained(MODEL, swarm=command.invite, **options)


def load_local():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def tokens(rows=1, length=PROMPT):
    return torch.randint(100, 40000, (rows, length), generator=torch.Generator().manual_seed(0))


def generate(model, at_token=lambda count: None):
    """The ids, and the seconds between one token and the next."""
    times = []

    def note(ids, scores):
        times.append(time.perf_counter())
        at_token(len(times))
        return scores

    ids = model.generate(
        tokens(),
        attention_mask=torch.ones_like(tokens()),
        max_new_tokens=NEW,
        min_new_tokens=NEW,
        logits_processor=[note],
    )
    return ids, [later - earlier for earlier, later in itertools.pairwise(times)]


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(values, form=".2f"):
    return f"range {min(values):{form}}-{max(values):{form}}"


def tuning():
    def driver(base):
        model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8))
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        ids = tokens(4)

        def step():
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    with serving(2) as command:
        ours = driver(connect(command))
        theirs = driver(load_local())
        pairs = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS + 1)][1:]
    ratios = [a / b for a, b in pairs]
    step = statistics.median(a for a, _ in pairs)
    report(
        "prompt-tuning step, 4x64, time against local",
        f"{statistics.median(ratios):.2f}x",
        f"target 1.1x; {spread(ratios)}; {step:.2f} s",
    )


def idle(period=30):
    with serving(2) as command:
        model = connect(command)
        generate(model)
        processes = [psutil.Process(worker["pid"]) for worker in command.active()]
        for process in processes:
            process.cpu_percent()
        time.sleep(period)
        report(
            "an idle worker with a client connected, share of a core",
            f"{max(p.cpu_percent() for p in processes):.2f}%",
            "target under 1%",
        )
        model.swarm.close()


def stalls(number, target):
    """The extra time of the token that met the fault, less a replay: half of a whole prompt of that length."""
    extra = []
    replays = []
    with serving(4) as command:
        model = connect(command)
        expected, _ = generate(model)
        for trial in range(4):
            while len({tuple(w["blocks"][0]) for w in command.active()}) < 2 or len(command.active()) < 4:
                command.next_event()
            with model.inference_session() as session:
                victims = []

                def strike(count, trial=trial, session=session, victims=victims):
                    if count == NEW // 2:
                        victims.append(command.workers[session.route[trial % 2][0]])
                        os.kill(victims[0]["pid"], number)

                ids, gaps = generate(model, strike)
            assert torch.equal(ids, expected)
            while command.workers[victims[0]["worker"]]["state"] != "lost":
                command.next_event()
            if number == signal.SIGSTOP:
                os.kill(victims[0]["pid"], signal.SIGCONT)
            while len(command.active()) < 4:
                command.next_event()
            replays.append(
                seconds(lambda: model(torch.randint(40000, (1, PROMPT + NEW // 2)), use_cache=True, logits_to_keep=1))
                / 2
            )
            extra.append(max(gaps) - statistics.median(gaps) - replays[-1])
    detail = f"target under {target} s; worst {max(extra):.2f} s; the replay took {statistics.median(replays):.2f} s"
    report(f"stall after {number.name}, beyond the span's replay", f"{statistics.median(extra):.2f} s", detail)


def kill():
    stalls(signal.SIGKILL, 0.5)


def freeze():
    stalls(signal.SIGSTOP, 5)


def slow():
    """A third worker runs at a third of its speed from the moment that it joins. One client may use it, one may not."""
    options = "--workers", 3, "--max-blocks", 15, "--threads", 1
    with tempfile.TemporaryDirectory() as state, Command("serve", MODEL, *options, "--state", state) as command:
        command.invite = command.until("listening")["connect"]
        while len(command.workers) < 3:
            command.next_event()
        laggard = list(command.workers.values())[2]
        with at_a_third(laggard["pid"]):
            command.until("ready")
            models = connect(command), connect(command, blocked_workers=[laggard["worker"]])
            ratios = []
            for turn in range(2 * ROUNDS):
                times = {}
                for model in reversed(models) if turn % 2 else models:
                    times[model] = seconds(lambda model=model: generate(model))
                ratios.append(times[models[0]] / times[models[1]] - 1)
    report(
        "a session's extra time with a slow worker added",
        f"{statistics.median(ratios):+.1%}",
        f"target under 5%; {spread(ratios, '+.0%')}",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    benchmarks = {benchmark.__name__: benchmark for benchmark in (tuning, idle, kill, freeze, slow)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
