task:
  use: distrain.hf:CausalLM
  model: &model HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, lora_alpha: 16}
data:
  train: {use: finetune.py:conversations, rows: 160}
  valid: {use: finetune.py:conversations, rows: 16, seed: 1}
  map: {use: distrain.hf:chat, model: *model}
epochs: 1
batch_size: 8
optimizer: {use: torch.optim:AdamW, lr: {cosine: [1e-3, 0], warmup: 0.1}}
clip: 1.0
derived: {perplexity: exp(loss)}
validate: {every: 10}
log: {every: 2}
cluster: {workers: 2, gpus: 0}
