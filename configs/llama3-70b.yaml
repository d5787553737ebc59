# The shape of Llama 3.1 70B, from scratch. It fits a v6e-128:
#   python -m zerojax.plan configs/llama3-70b.yaml --target v6e-128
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
zero: {stage: 3}
batch: {size: 128}
data: {sequence_length: 8192}
optimizer: {name: adamw, lr: 1.5e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, final_scale: 0.1}
eval: {every: 1000}
run: {steps: 100000, dir: runs/llama3-70b}
checkpoint: {every: 1000}
