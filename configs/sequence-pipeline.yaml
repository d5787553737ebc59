# Four stages kept busy by a single row, cut into eight chunks along the sequence:
#   JAX_NUM_CPU_DEVICES=4 python -m zerojax.train configs/sequence-pipeline.yaml
pipeline: {stages: 4, sequence_chunks: 8}
batch: {size: 1}
data: {sequence_length: 1024}
optimizer: {lr: 3e-3, weight_decay: 0.01}
schedule: {warmup_steps: 10}
run: {steps: 100, dir: runs/sequence-pipeline}
