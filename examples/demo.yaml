# Fine-tunes a small pretrained model on Python's language reference. `make demo` writes the text and runs this.
model: HuggingFaceTB/SmolLM2-135M
data:
  path: runs/demo-data/train.jsonl
  seq_len: 64
steps: 18
batch_size: 8
microbatch_size: 2
optimizer: {lr: 3e-4, warmup_steps: 2}
workers: 2
stages: 2
output: runs/demo
