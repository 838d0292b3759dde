# The paper's second stage: Chain-of-Sight, on 64 GPUs. Run paper_2d.yaml first.
kind: vlm
output: runs/paper
model:
  start: runs/paper_2d
sequence:
  format: paper
  rotation: full
  order: near_to_far
  chain: 2d_3d
  parts: center_size_rotation
  serialization: interleaved
data:
  mixture:
    - {file: runs/data/ARKitScenes.jsonl}
    - {file: runs/data/Hypersim.jsonl}
    - {file: runs/data/KITTI.jsonl}
    - {file: runs/data/nuScenes.jsonl}
    - {file: runs/data/Objectron.jsonl}
    - {file: runs/data/SUNRGBD.jsonl}
  pack_tokens: 16384
  step_tokens: 131072 # a minimum: with one pack on each of 64 GPUs, a step has 2^20 tokens
  workers: 4
optimizer:
  steps: 37000
  learning_rate: 1.0e-5
  weight_decay: 0.05
  schedule: cosine
  warmup: 0.03
zero3: true
