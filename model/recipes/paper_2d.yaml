# The paper's first stage: 2D detection and grounding, mixed with general instruction data.
# The paper gives the mixture's epochs but no optimizer for this stage, so this uses paper.yaml's.
kind: vlm
output: runs/paper_2d
model:
  compose:
    vision: google/siglip-so400m-patch14-384
    language: Qwen/Qwen2-7B-Instruct
    tile: 448
    max_tiles: 12
sequence:
  format: paper
data:
  mixture:
    - {file: runs/data/objects365.jsonl, epochs: 5}
    - {file: runs/data/coco.jsonl, epochs: 12}
    - {file: runs/data/lvis.jsonl, epochs: 3}
    - {file: runs/data/bdd100k.jsonl, epochs: 3}
    - {file: runs/data/nuimages.jsonl, epochs: 3}
    - {file: runs/data/egoobjects.jsonl, epochs: 3}
    - {file: runs/data/refcoco.jsonl, epochs: 3}
    - {file: runs/data/refcoco+.jsonl, epochs: 3}
    - {file: runs/data/refcocog.jsonl, epochs: 3}
    - {file: runs/data/flickr30k.jsonl, epochs: 3}
    - {file: runs/data/blip3_ocr.jsonl, epochs: 1}
    - {file: runs/data/instructions.jsonl, epochs: 1}
  pack_tokens: 16384
  step_tokens: 131072
  workers: 4
optimizer:
  steps: 0 # one pass over the mixture
  learning_rate: 1.0e-5
  weight_decay: 0.05
  schedule: cosine
  warmup: 0.03
zero3: true
