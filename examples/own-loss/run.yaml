model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: {loss: "my_losses:Focal", options: {gamma: 2}}
data: {path: examples/tutorial/chats.jsonl, seq_len: 64}
lora: {r: 16, alpha: 32}
optimizer: {lr: 2e-3, schedule: constant}
steps: 4
batch_size: 6
microbatch_size: 2
output: runs/focal
