"""A callback that saves a sheet of a model's digits at each validation."""

import io

import torch
from PIL import Image

import distrain


class SaveSamples(distrain.Callback):
    """The task's `sample(labels)` gives 64 pixels from -1 to 1 for each label."""

    def on_validation(self, state, metrics):
        if state.rank == 0:
            labels = torch.arange(10, device=next(state.task.parameters()).device).repeat(6)
            framed = torch.nn.functional.pad(state.task.sample(labels).reshape(6, 10, 8, 8), (1, 1, 1, 1), value=-1)
            sheet = framed.permute(0, 2, 1, 3).reshape(60, 100)
            picture = Image.fromarray(((1 - sheet.clamp(-1, 1)) * 127).byte().cpu().numpy())
            picture.resize((500, 300), Image.NEAREST).save(file := io.BytesIO(), "PNG")
            state.write(f"samples-{state.step:05}.png", file.getvalue())
