# Four stages of two ZeRO shards each, filled by eight microbatches of rows:
#   JAX_NUM_CPU_DEVICES=8 python -m zerojax.train configs/pipeline.yaml
pipeline: {stages: 4, schedule: 1f1b}
batch: {size: 16, microbatches: 8}
optimizer: {lr: 3e-3, weight_decay: 0.01}
schedule: {warmup_steps: 10}
report: {draw_schedule: true}
run: {steps: 100, dir: runs/pipeline}
