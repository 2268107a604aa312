task: {use: gan.py:Gan}
data:
  train: data/digits-train.parquet
  valid: data/digits-valid.parquet
epochs: 120
batch_size: 64
optimizers:                 # in this order, on each step's rows
  critic: {use: torch.optim:Adam, module: critic, lr: 1e-3, betas: [0.5, 0.999]}
  artist: {use: torch.optim:Adam, module: artist, lr: 1e-3, betas: [0.5, 0.999]}
ema: 0.99
validate: {metric: auroc, mode: min}   # the nearer to chance the critic is, the better
callbacks: [pictures.py:SaveSamples]
cluster: {workers: 2, gpus: 0}
