model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: {name: kto, beta: 0.1}
data: {path: examples/preferences/labelled.jsonl, seq_len: 64}
lora: {r: 16, alpha: 32}   # the base under it is the reference
optimizer: {lr: 2e-4, schedule: constant}
steps: 4
batch_size: 6
microbatch_size: 2
output: runs/kto
