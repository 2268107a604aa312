task: {use: pretrain.py:Transformer, length: &length 128}
data:
  train:
    mix:
      manual: {from: pretrain.py:manual, weight: 1}
      library: {from: pretrain.py:library, weight: 3}
  valid: 0.01
  map: {use: pretrain.py:tokenize, shortest: 40}
  pack: {column: tokens, length: *length}
steps: 600
batch_size: 32
optimizer:
  use: torch.optim:AdamW
  lr: &lr {constant: 5e-3, warmup: 30, cooldown: 100}
  groups:
    - match: ["blocks.*proj*weight", "blocks.*.linear?.weight"]   # the hidden matrices
      use: torch.optim:Muon
      lr: *lr
      adjust_lr_fn: match_rms_adamw
clip: 1.0
derived: {bits_per_byte: loss / log(2)}
validate: {every: 200}
cluster: {workers: 2, gpus: 0}
