# A run for spot GPUs: swarm submit examples/cloud.yaml output=s3://BUCKET/first --cluster cluster/aws.yaml
model: HuggingFaceTB/SmolLM2-135M
data:
  path: docs/*.md   # small local files travel with the job; put a real corpus in the bucket
  seq_len: 256
steps: 200
batch_size: 32
optimizer: {lr: 1e-4, warmup_steps: 10}
workers: {min: 2, max: 4}
stages: 2
checkpoint: {minutes: 5}
