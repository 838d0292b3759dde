# Fine-tunes `edge` on your camera and your objects, in minutes on a CPU:
#   la3d train model/recipes/edge_finetune.yaml data.labels=labels.csv
kind: edge
output: runs/edge_finetuned
start: edge
data:
  labels: ???
  label_epochs: 16
  objects: 64
optimizer:
  learning_rate: 1.0e-4
  beta2: 0.98
  warmup: 0.1
  save_every: 100
