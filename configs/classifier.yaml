# For the task in examples/image_classifier.py:
#   python -m zerojax.train --task examples/image_classifier.py:task configs/classifier.yaml
task: {width: 16, depth: 2}
batch: {size: 32}
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup_steps: 5}
eval: {every: 16}
run: {epochs: 3, dir: runs/classifier}
checkpoint: {every: 32, keep: 1}
