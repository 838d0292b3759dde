# A tiny version of the paper's model, trained from random weights on images of colored blocks.
# It needs no data and no download, and shows that training works on this machine.
kind: vlm
output: runs/smoke
model:
  compose:
    vision:
      {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2,
       image_size: 32, patch_size: 8}
    language:
      {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4,
       num_key_value_heads: 2, max_position_embeddings: 4096}
    tile: 48
    max_tiles: 2
data:
  toys: 400
  pack_tokens: 1024
  step_tokens: 1024
optimizer:
  steps: 400
  learning_rate: 5.0e-3
  save_every: 100
gradient_checkpointing: false
