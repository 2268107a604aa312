"""Projects for the checkpoint tests."""

from pathlib import Path

from spikekit import regression

TASKS = Path(__file__).with_name("checkpoint_tasks.py")


def own(name, **arguments):
    return {"use": f"{TASKS}:{name}", **arguments}


def adapted(folder, steps, spoil=None, **config):
    return regression(folder, 12 * steps, spoil, **{"task": own("Adapted"), "batch_size": 12} | config)


def frozen_folders(top):
    return sorted(each.name for each in Path(top).glob("frozen-*"))


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
