"""Optimizers with their schedules, EMA, fp16 loss scaling, master weights and the fused step."""
