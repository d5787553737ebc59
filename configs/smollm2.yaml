# Fine-tunes all of SmolLM2-135M for a few steps, and exports it. Two CPU devices are enough:
#   JAX_NUM_CPU_DEVICES=2 python -m zerojax.train configs/smollm2.yaml data.path=YOUR_TEXT
# Without data.path it reads Python's own documentation.
model: {pretrained: HuggingFaceTB/SmolLM2-135M}
data: {sequence_length: 128}
batch: {size: 4}
optimizer: {name: adamw, lr: 1e-4}
eval: {every: 10, max_rows: 16}
sample: {tokens: 32}
run: {steps: 10, dir: runs/smollm2, export: runs/smollm2/export}
checkpoint: {keep: 1}
