# A Mixtral of 1.9M parameters on Python's own documentation, read as bytes. It needs no accelerator.
# To spread its experts over four virtual devices:
#   JAX_NUM_CPU_DEVICES=4 python -m zerojax.train configs/tiny-experts.yaml mesh.expert=4
model:
  architecture: mixtral
  layers: 4
  width: 128
  heads: 4
  mlp_width: 128
  experts: 8
  active_experts: 2
  balance_loss: 0.01
  z_loss: 0.001
batch: {size: 16}
data: {sequence_length: 128}
optimizer: {name: muon, lr: 3e-3, weight_decay: 0.01}
schedule: {name: constant, warmup_steps: 10}
run: {steps: 300, dir: runs/tiny-experts}
checkpoint: {every: 100, keep: 3}
