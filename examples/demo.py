"""Fine-tune on Python's language reference, export the result, and sample from it with plain `transformers`.

Arguments are passed on to `swarm train` as overrides.
"""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

PROMPT = 'The "with" statement'
EXPORT = "runs/demo-model"


def write_data(folder):
    # Topics quote each other, so they are split into paragraphs, each of which is kept once.
    paragraphs = list(dict.fromkeys(p for _, text in sorted(topics.items()) for p in text.split("\n\n") if p.strip()))
    rows = [json.dumps({"text": "\n\n".join(paragraphs[n : n + 12])}) + "\n" for n in range(0, len(paragraphs), 12)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(row for n, row in enumerate(rows) if n % 20))
    (folder / "held-out.jsonl").write_text("".join(rows[::20]))


def swarm(*arguments):
    print("$ swarm", *arguments, flush=True)
    with subprocess.Popen([sys.executable, "-m", "swarm", *arguments]) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # it got the Ctrl-C too, and is writing a checkpoint
                continue
    if process.returncode:
        sys.exit(process.returncode)


def sample():
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging, set_seed

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(EXPORT), AutoModelForCausalLM.from_pretrained(EXPORT)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=80, min_new_tokens=40, do_sample=True, temperature=0.6)
    print(f"\nA sample from {EXPORT}:\n\n{tokenizer.decode(tokens[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    write_data(Path("runs/demo-data"))
    swarm("train", str(Path(__file__).with_suffix(".yaml")), *sys.argv[1:])
    swarm("export", "runs/demo", EXPORT)
    sample()
