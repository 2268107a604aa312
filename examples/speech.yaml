# Afterwards: distrain eval runs/speech --average 5
task: speech.py:Recognizer
data:
  train: {use: speech.py:Utterances, count: 800, seed: 1}
  valid: {use: speech.py:Utterances, count: 300, seed: 2}
  collate: speech.py:pad
epochs: 12
batch_size: {total: 2000, of: frames}
optimizer: {use: torch.optim:AdamW, lr: {constant: 3e-3, warmup: 30}}
clip: 1.0
callbacks: [speech.py:WordErrorRate]
validate: {metric: wer}
checkpoint: {keep: 1, keep_best: 5}
cluster: {workers: 2, gpus: 0}
