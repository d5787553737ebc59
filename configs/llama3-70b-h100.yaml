# The shape of Llama 3.1 70B, from scratch, on 64 H100s in 8 hosts:
#   python -m zerojax.plan configs/llama3-70b-h100.yaml --target h100-64
# Each stage is one host, so ZeRO and tensor parallelism communicate only within a host.
# To train it, add data.path and data.tokenizer; to fine-tune, data.path and model.pretrained.
model:
  layers: 80
  width: 8192
  heads: 64
  kv_heads: 8
  mlp_width: 28672
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: {name: llama3, factor: 8}
mesh: {tensor: 4}
pipeline: {stages: 8, schedule: interleaved, virtual_stages: 5}
zero: {stage: 2}
batch: {size: 128, microbatches: 64}
data: {sequence_length: 8192}
optimizer: {name: adamw, lr: 1.5e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, final_scale: 0.1}
eval: {every: 1000}
run: {steps: 100000, dir: runs/llama3-70b-h100}
checkpoint: {every: 1000}
