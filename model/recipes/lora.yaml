# LoRA on one GPU, for any `transformers` VLM or a la3d checkpoint.
kind: vlm
output: runs/lora
model:
  start: Qwen/Qwen3-VL-2B-Instruct
  lora_rank: 32
data:
  mixture:
    - {file: runs/data/conversations.jsonl, epochs: 2}
  pack_tokens: 4096
  step_tokens: 16384
  workers: 4
optimizer:
  learning_rate: 2.0e-4
  save_every: 200
