# A Llama of 0.9M parameters on Python's own documentation, read as bytes. It needs no accelerator.
zero:
  stage: 3
batch:
  size: 16
optimizer:
  name: muon
  lr: 3e-3
  weight_decay: 0.01
schedule:
  name: constant
  warmup_steps: 10
model:
  layers: 4
  width: 128
  heads: 4
data:
  sequence_length: 128
run:
  steps: 300
  dir: runs/tiny
checkpoint:
  every: 100
  keep: 3
