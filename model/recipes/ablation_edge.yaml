# A short run of a small `edge`, to compare sequence layouts. docs/benchmarks.md has the command.
kind: edge
output: runs/ablation_edge
model:
  width: 96
  layers: 2
data:
  folder: runs/scenes
  scenes: 4000
  objects: 64
optimizer:
  steps: 1500
  learning_rate: 2.0e-3
  beta2: 0.98
  schedule: linear
