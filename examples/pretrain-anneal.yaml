# After `distrain train examples/pretrain.yaml`: cool its step 400 down on more prose.
extends: pretrain.yaml
branch_from: ../runs/pretrain/checkpoints/step-400
steps: 500
data: {train: {mix: {manual: {weight: 3}}}}
