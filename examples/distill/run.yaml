model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: {name: distill, cross_entropy_weight: 0.1}
data: {path: runs/taught.jsonl, seq_len: 64}   # examples/distill/score.py writes it
optimizer: {lr: 2e-5, schedule: constant}
steps: 4
batch_size: 6
microbatch_size: 2
output: runs/distill
