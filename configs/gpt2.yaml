# Fine-tunes GPT-2 for a few steps, and exports the step with the lowest held-out loss. A CPU is enough:
#   python -m zerojax.train configs/gpt2.yaml data.path=YOUR_TEXT
model: {pretrained: openai-community/gpt2}
data: {sequence_length: 64}
batch: {size: 4}
optimizer: {name: adamw, lr: 1e-4}
eval: {every: 3, fraction: 0.05, max_rows: 16}
sample: {tokens: 32}
run: {steps: 6, dir: runs/gpt2, export: runs/gpt2/export, export_best: true}
checkpoint: {keep: 1}
