# The shape of Llama 3.1 8B, from scratch. It fits eight H100s or a v6e-16:
#   python -m zerojax.plan configs/llama3-8b.yaml --target h100-8 batch.size=8
#   python -m zerojax.plan configs/llama3-8b.yaml --target v6e-16
# To train it, add data.path and data.tokenizer; to fine-tune, data.path and model.pretrained.
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: {name: llama3, factor: 8}
zero: {stage: 3}
batch: {size: 16}
data: {sequence_length: 8192}
optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, final_scale: 0.1}
eval: {every: 1000}
run: {steps: 100000, dir: runs/llama3-8b}
checkpoint: {every: 1000}
