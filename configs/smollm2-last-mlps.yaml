# Muon on the MLP matrices of SmolLM2-135M's last four layers, with all else frozen.
model: {pretrained: HuggingFaceTB/SmolLM2-135M}
precision: {frozen: bfloat16}
data: {sequence_length: 128}
batch: {size: 4}
optimizer:
  name: muon
  lr: 2e-3
  rules:
    - {match: "*", except: "layers/mlp/*", lr_scale: 0}
    - {match: "layers/mlp/*", layers: ":-4", lr_scale: 0}
eval: {every: 10, max_rows: 16}
sample: {tokens: 32}
run: {steps: 20, dir: runs/smollm2-last-mlps, export: runs/smollm2-last-mlps/export}
checkpoint: {keep: 1}
