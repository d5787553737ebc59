# The shape of Llama 3.1 8B on one row of 2^20 tokens, which eight H100s share. docs/performance.md has longer rows.
# JAX reserves 75% of a card unless it is told to take more, so set this to plan and to train:
#   export XLA_CLIENT_MEM_FRACTION=0.92
#   python -m zerojax.plan configs/llama3-8b-long.yaml --target h100-8 data.path=books.jsonl
# To train it, add data.path and data.tokenizer.
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: {name: llama3, factor: 8}
mesh: {context: 8}
zero: {stage: 3}
compiler:
  options:
    # Overlapping one layer with the next costs memory, and saves little time where attention takes nearly all of it.
    optimization_level: null
    # To time a fusion XLA gives it buffers of its own, and the one that saves a layer's input would need 65 GiB.
    xla_gpu_experimental_enable_fusion_autotuner: false
batch: {size: 1}
data: {sequence_length: 1048576}
optimizer: {name: adamw, lr: 2e-5, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 20, final_scale: 0.1}
eval: {every: 100}
run: {steps: 1000, dir: runs/llama3-8b-long}
checkpoint: {every: 20}
