# Fine-tunes SmolVLM-256M to lift boxes, with LoRA on a CPU. docs/training.md creates its data.
kind: vlm
output: runs/smolvlm
model:
  start: HuggingFaceTB/SmolVLM-256M-Instruct
  lora_rank: 16
  # One 256 px view of 16 tokens, since the encoder would otherwise take nearly all the time.
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  mixture:
    - {file: runs/data/boxes.jsonl}
  pack_tokens: 448
  step_tokens: 448
optimizer:
  steps: 700
  learning_rate: 6.0e-4
  beta2: 0.98
  save_every: 100
gradient_checkpointing: false
