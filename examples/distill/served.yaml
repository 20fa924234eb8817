model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: {name: distill, teacher: runs/teacher/connect.invite}
data: {path: examples/tutorial/chats.jsonl, seq_len: 64}
optimizer: {lr: 2e-5, schedule: constant}
steps: 4
batch_size: 6
microbatch_size: 2
output: runs/distill-served
