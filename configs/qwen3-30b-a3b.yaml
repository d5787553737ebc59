# The shape of Qwen3-30B-A3B, from scratch, for two hosts of eight H100s. Tokens travel only within a host:
#   python -m zerojax.plan configs/qwen3-30b-a3b.yaml --target h100-16
# To train it, add data.path and data.tokenizer; to fine-tune, data.path and model.pretrained.
model:
  architecture: qwen3_moe
  layers: 48
  width: 2048
  heads: 32
  kv_heads: 4
  head_width: 128
  mlp_width: 768
  experts: 128
  active_experts: 8
  balance_loss: 0.001
  vocab_size: 151936
  rope_theta: 1000000
  norm_eps: 1e-6
mesh: {expert: 8}
batch: {size: 16}
data: {sequence_length: 4096}
optimizer: {name: muon, lr: 3e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, final_scale: 0.1}
eval: {every: 1000}
run: {steps: 100000, dir: runs/qwen3-30b-a3b}
checkpoint: {every: 1000}
