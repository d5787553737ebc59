# Trains adapters of rank 8 on SmolLM2-135M, whose own weights stay frozen, in bfloat16. The export has them merged.
# Add precision.frozen=nf4 to store those weights in 4 bits.
model: {pretrained: HuggingFaceTB/SmolLM2-135M, lora: {rank: 8, alpha: 16}}
precision: {frozen: bfloat16}
data: {sequence_length: 128}
batch: {size: 4}
optimizer: {name: adamw, lr: 5e-4}
eval: {every: 10, max_rows: 16}
sample: {tokens: 32}
run: {steps: 20, dir: runs/smollm2-lora, export: runs/smollm2-lora/export}
checkpoint: {keep: 1}
