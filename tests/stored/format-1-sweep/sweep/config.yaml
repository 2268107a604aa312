task: {use: '/project/descent.py:Descent'}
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
dir: /project/sweep
seed: 0
epochs: null
steps: 4
time_limit: null
batch_size: 4
accumulate: 1
micro_batch_size: null
optimizer: {use: 'torch.optim:SGD', lr: 1}
optimizers: {}
lr_scheduler: null
freeze: []
params: {}
derived: {}
clip: null
ema: null
precision: fp32
compile: false
find_unused_parameters: false
profile: null
init_from: null
callbacks: []
spike: {rule: quantile, action: recover, window: null, warmup: null, snapshot_every: 50, mode: min, atol: null, rtol: 2.0,
  finite_only: true, exclude_batches_path: null}
validate: {every: 1, metric: loss, mode: min, patience: null}
checkpoint: {every: 10min, keep: 3, keep_best: 1}
log:
  every: 50
  to: []
  project: null
cluster:
  workers: 1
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
tune:
  space:
    optimizer.lr:
      grid: [0.5, 0.25, 1.0, 0.125]
  search: random
  scheduler: asha
  trials: 3
  budget: null
  concurrent: 1
  fresh_workers: false
  grace: 0.25
  reduction: 4.0
  interval: 0.125
