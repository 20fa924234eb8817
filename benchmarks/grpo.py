"""GRPO on SmolLM2-135M-Instruct, with the sums of examples/grpo, on two workers of one thread.

python -m benchmarks.grpo [learning] [speed]

`learning` kills a worker twice. `speed` takes turns with TRL's GRPOTrainer on two threads, both in fp32 and with
PyTorch's default matrix library unless SWARM_ONEDNN=1 is set. Their learning rate is so low that both sides keep
sampling from the same model. Its rewards are random, so that no completion is left out for lack of signal.
"""

import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time

import swarm
from benchmarks.common import report, spread
from examples.grpo.train import RUN, correct, problems

WORKERS = {"workers": 2, "threads": 1, "precision": "fp32", "device": "cpu", "backup": "off", "rebalance": False}
KILLED_AFTER = 4, 11
ROUNDS = 2
TIMED_STEPS = 2  # Each turn has one more before them, as our update of the weights follows a step's event.
TINY_LR = 1e-9
MICROBATCH = 8


def mean_reward(events):
    return statistics.mean(event["scalars"]["reward"] for event in events)


def learning():
    training, held_out = problems()
    pids = {}
    killed = []

    def on_event(event):
        if event["event"] == "worker" and event["state"] == "active":
            pids[event["worker"]] = event["pid"]
        elif event["event"] == "worker" and event["state"] == "lost":
            killed.append(pids.pop(event["worker"]))
        elif event["event"] == "step" and event["step"] in KILLED_AFTER[len(killed) :]:
            threading.Timer(0.8, os.kill, (next(iter(pids.values())), signal.SIGKILL)).start()  # It is generating then.

    def train(**changes):
        with tempfile.TemporaryDirectory() as output:
            settings = RUN | WORKERS | {"stages": 1, "output": output}
            return swarm.train(settings, data=training, eval_data=held_out, rewards=correct, quiet=True, **changes)

    untrained = train(steps=1, batch_size=8, optimizer={"lr": 0})
    began = time.monotonic()
    result = train(callbacks=on_event)
    assert len(killed) == len(KILLED_AFTER), killed
    steps = result.history
    detail = f"{len(steps)} steps in {time.monotonic() - began:.0f} s, through {len(killed)} kills"
    first, last = mean_reward(steps[:5]), mean_reward(steps[-5:])
    report("GRPO: mean reward of the first and the last 5 steps", f"{first:.2f}, {last:.2f}", detail)
    evaluations = [*untrained.evaluations, *result.evaluations]
    rewards = ", ".join(f"{event['scalars']['reward']:.2f}" for event in evaluations)
    report("GRPO: held-out reward at the start, and at each evaluation", rewards, "target: it rises clearly")


def dice(completions, **kwargs):
    return [random.random() for _ in completions]


def run_trl(pipe):
    """Take a turn whenever asked, and answer with the seconds of its timed steps."""
    os.environ.pop("OMP_NUM_THREADS", None)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    import datasets
    import torch
    import transformers
    import trl

    torch.set_num_threads(2)

    class Turns(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            pipe.send(None)
            pipe.recv()

        def on_step_end(self, args, state, *_, **__):
            if state.global_step % (TIMED_STEPS + 1) == 1:
                self.began = time.monotonic()
            elif state.global_step % (TIMED_STEPS + 1) == 0:
                pipe.send((time.monotonic() - self.began) / TIMED_STEPS)
                pipe.recv()

    objective = RUN["objective"]
    config = trl.GRPOConfig(
        tempfile.gettempdir(),
        per_device_train_batch_size=RUN["batch_size"],
        num_generations=objective["num_generations"],
        max_completion_length=objective["max_completion_length"],
        learning_rate=TINY_LR,
        max_steps=1000,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(problems()[0])
    trl.GRPOTrainer(RUN["model"], dice, config, data, callbacks=[Turns()]).train()


def speed():
    os.environ.setdefault("SWARM_ONEDNN", "0")
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    peer = context.Process(target=run_trl, args=(other_end,), daemon=True)
    peer.start()
    other_end.close()
    ours = []
    theirs = []
    times = []

    def on_event(event):
        """The run waits while this does."""
        if event["event"] == "step":
            times.append(event["time"])
            if event["step"] % (TIMED_STEPS + 1) == 0:
                ours.append((times[-1] - times[-1 - TIMED_STEPS]) / TIMED_STEPS)
                pipe.send(None)
                theirs.append(pipe.recv())

    try:
        pipe.recv()
        with tempfile.TemporaryDirectory() as output:
            changes = {"eval": None, "steps": ROUNDS * (TIMED_STEPS + 1), "microbatch_size": MICROBATCH}
            settings = RUN | WORKERS | changes | {"output": output}
            options = {"optimizer": {"lr": TINY_LR}, "callbacks": on_event, "quiet": True}
            swarm.train(settings, data=problems()[0], rewards=dice, **options)
    finally:
        peer.kill()
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    seconds = f"{statistics.median(ours):.2f} s a step against {statistics.median(theirs):.2f}"
    report(
        "GRPO steps a second, against TRL",
        f"{statistics.median(ratios):.2f}x",
        f"target 1.3x; {spread(ratios)}; {seconds}",
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["learning", "speed"]:
        {"learning": learning, "speed": speed}[name]()
