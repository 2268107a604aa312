task: {use: finetune.py:LanguageModel, model: &model distilbert/distilgpt2}
data:
  train: {use: finetune.py:paragraphs, model: *model, most_rows: 192}   # null takes all
  valid: {use: finetune.py:paragraphs, model: *model, most_rows: 32, held_out: true}
  collate: finetune.py:pad
epochs: 2
batch_size: 8
accumulate: {1: 2}
freeze: [model.transformer.wte, model.transformer.wpe, "model.transformer.h.[0-3]"]   # to suit a CPU
optimizer:
  use: torch.optim:AdamW
  lr: {cosine: [2e-4, 0], warmup: 0.1}
  weight_decay: 0.1
  groups:
    - {match: ["*.bias", "*.ln_*"], weight_decay: 0}
clip: 1.0
derived: {perplexity: exp(loss)}
validate: {metric: perplexity, every: 12}
checkpoint: {keep: 1}
log: {every: 4}
cluster: {workers: 2, gpus: 0}
