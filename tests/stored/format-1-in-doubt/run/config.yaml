task: {use: '/project/blocks.py:Blocks'}
data:
  train: /project/rows.parquet
  valid: null
  shuffle: true
  drop_last: false
  loaders: 0
  memory: 2GB
  columns: null
  map: null
  pack: null
  collate: null
  transform: null
  weights: null
  group_by_length: null
  exclude: null
  revision: 0
  dtypes: {}
  fill: {}
  csv:
    separator: null
    decimal: null
    header_line: null
    quotes: true
    encoding: null
    text: []
dir: /project/run
seed: 0
epochs: null
steps: 14
time_limit: null
batch_size: 6
accumulate: 1
micro_batch_size: 2
optimizer: {use: 'torch.optim:AdamW', lr: 0.01}
optimizers: {}
lr_scheduler: null
freeze: []
params: {}
derived: {}
clip: null
ema: 0.5
precision: fp32
compile: false
find_unused_parameters: false
profile: null
init_from: null
callbacks:
- {use: '/project/blocks.py:Mishaps'}
spike: {rule: quantile, action: recover, window: null, warmup: null, snapshot_every: 50, mode: min, atol: null, rtol: 2.0,
  finite_only: true, exclude_batches_path: null}
validate: {every: null, metric: loss, mode: min, patience: null}
checkpoint: {every: 10, keep: 3, keep_best: 1}
log:
  every: 1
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
