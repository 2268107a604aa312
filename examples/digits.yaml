task: {use: digits.py:Digits, width: 256}
data:
  train: data/digits-train.parquet
  valid: data/digits-valid.parquet
epochs: 20
batch_size: 64              # rows over all workers
accumulate: {10: 2}         # from epoch 10 on, a step takes two batches
optimizer:
  use: torch.optim:AdamW
  lr: {cosine: [1e-2, 0], warmup: 20}
validate: {metric: accuracy, mode: max}
cluster: {workers: 2, gpus: 0}
