task: {use: diffusion.py:Diffusion}
data:
  train: data/digits-train.parquet
  valid: data/digits-valid.parquet
epochs: 150
batch_size: 128
optimizer: {use: torch.optim:AdamW, lr: {cosine: [3e-3, 3e-4], warmup: 50}}
params:
  hide_label: {linear: [0.5, 0.1], eval: 0}   # how often the model is not told the digit
ema: 0.99                                     # validation, samples and export use the averaged weights
callbacks: [pictures.py:SaveSamples]
cluster: {workers: 2, gpus: 0}
