model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: {name: dpo, beta: 0.1}
data: {path: examples/preferences/pairs.jsonl, seq_len: 64}
optimizer: {lr: 5e-6, schedule: constant}
steps: 4
batch_size: 3              # pairs
microbatch_size: 1
output: runs/dpo
