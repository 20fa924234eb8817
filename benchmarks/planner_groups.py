"""The planner's estimate of a rank's peak memory against real runs, for each kind of device group.

python -m benchmarks.planner_groups [tensor] [zero2] [zero3] [context] [expert]
"""

import sys
import tempfile

import psutil

from benchmarks.common import MIB, SMALL_LLAMA, Training, interpreter, peak_of, report, run_file

LLAMA = SMALL_LLAMA | {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_hidden_layers": 6}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "num_key_value_heads": 12}
MOE = LLAMA | EXPERTS | {"model_type": "qwen3_moe"}
CASES = {
    "tensor": (LLAMA, {"tensor": 2}),
    "zero2": (LLAMA, {"fsdp": 2, "zero": 2}),
    "zero3": (LLAMA, {"fsdp": 2, "zero": 3}),
    "context": (LLAMA, {"context": 2}),
    "expert": (MOE, {"expert": 2}),
}
STEPS = 2


def run(name, interpreter_bytes):
    """The peak is that of the fullest rank, through some steps and a checkpoint."""
    model, parallel = CASES[name]
    changes = {
        "parallel": parallel,
        "workers": 1,
        "stages": 1,
        "batch_size": 8,
        "recompute": False,
        "checkpoint": {"every": STEPS},
        "memory": "4GiB",  # Without a limit, the allocator keeps what is freed.
    }
    with tempfile.TemporaryDirectory() as folder, Training(folder, run_file(folder, model, **changes)) as training:
        plan = training.until("plan")
        training.steps(STEPS)
        training.until("checkpoint")
        training.steps(1)
        (worker,) = training.active()
        ranks = [worker["pid"], *(child.pid for child in psutil.Process(worker["pid"]).children())]
        peaks = [peak_of(pid) - interpreter_bytes for pid in ranks]
    each = ", ".join(f"{peak / MIB:.0f}" for peak in peaks)
    detail = f"target within 15%; planned {plan['memory'] / MIB:.0f} MiB, the ranks took {each}"
    report(f"the plan's memory with {name}", f"{plan['memory'] / max(peaks) - 1:+.0%}", detail)


if __name__ == "__main__":
    interpreter_bytes = interpreter()
    for name in sys.argv[1:] or CASES:
        run(name, interpreter_bytes)
