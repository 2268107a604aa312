task: {use: '/project/line.py:Line'}
data:
  train: /project/rows.parquet
  valid: /project/rows.parquet
  shuffle: true
  drop_last: false
  loaders: 0
  memory: 2GB
  columns: null
  collate: null
  transform: null
  weights: null
  group_by_length: null
  exclude: null
  csv:
    separator: null
    decimal: null
    header_line: null
    quotes: true
    encoding: null
    text: []
dir: /project/run
seed: 0
epochs: 3
steps: null
time_limit: null
batch_size: 4
accumulate: {2: 2}
micro_batch_size: 4
optimizer:
  use: torch.optim:SGD
  momentum: 0.9
  lr:
    cosine: [0.02, 0.002]
optimizers: {}
lr_scheduler: null
freeze: []
params:
  gain:
    linear: [1.0, 0.9]
derived: {}
clip: null
ema: 0.5
precision: fp32
compile: false
find_unused_parameters: false
profile: null
init_from: null
callbacks:
- {use: '/project/line.py:Count'}
spike: {rule: quantile, action: recover, window: null, warmup: null, snapshot_every: 50, mode: min, atol: null, rtol: 2.0,
  finite_only: true, exclude_batches_path: null}
validate: {every: null, metric: loss, mode: min, patience: null}
checkpoint: {every: 10min, keep: 1, keep_best: 1}
log:
  every: 5
  to: []
  project: null
cluster:
  workers: 0
  address: null
  gpus: 0.0
  cpus: 1.0
  accelerator: null
  resources: {}
  placement: pack
  include: []
  wait: null
  max_failures: 3
  hang_timeout: 10min
tune: null
