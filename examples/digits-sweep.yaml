task: {use: digits.py:Digits}
data:
  train: data/digits-train.parquet
  valid: data/digits-valid.parquet
epochs: 16
batch_size: 64
optimizer:
  use: torch.optim:AdamW
  lr: {cosine: [1e-2, 0], warmup: 20}
validate: {metric: accuracy, mode: max}
cluster: {workers: 2, gpus: 0}
tune:
  trials: 12
  scheduler: asha
  space:
    task.width: {choice: [32, 128, 512]}
    optimizer.lr.cosine.0: {loguniform: [1e-3, 1e-1]}   # the curve's first value
    accumulate: {choice: [1, {8: 2}]}
