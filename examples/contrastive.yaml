task: {use: contrastive.py:Halves}
data:
  train: data/digits-train.parquet
  valid: data/digits-valid.parquet
epochs: 30
batch_size: 120             # each row has 119 negatives, on any workers
exact: true                 # and the run has the same bits on any workers
optimizer:
  use: torch.optim:AdamW
  lr: {cosine: [5e-3, 0], warmup: 20}
validate: {metric: recall, mode: max}
cluster: {workers: 2, gpus: 0}
