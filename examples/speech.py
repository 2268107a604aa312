"""Speech recognition with CTC, on synthetic voices that speak a language of vowels."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import distrain

RATE, WINDOW, HOP = 8000, 128, 80  # samples in a second, in a frame, and from one frame to the next
FORMANTS = {"a": (730, 1090), "e": (530, 1840), "i": (270, 2290), "o": (570, 840), "u": (300, 870)}  # in Hz
LETTERS = "_ " + "".join(FORMANTS)  # the first is CTC's blank


def say(text, random):
    """A voice's pulses, filtered by each vowel's formants. Pitch, pace, throat and noise vary with the speaker."""
    period, pace, throat = random.integers(36, 90), random.uniform(0.07, 0.13), random.uniform(0.9, 1.1)
    sounds = []
    for letter in f" {text} ":
        samples = HOP * round(RATE / HOP * pace * random.uniform(0.8, 1.2))
        pulses, hertz = period * (np.arange(samples) % period == 0), np.fft.rfftfreq(samples, 1 / RATE)
        gains = sum(1 / (1 + ((hertz - throat * formant) / 90) ** 2) for formant in FORMANTS.get(letter, ()))
        sounds.append(np.fft.irfft(np.fft.rfft(pulses) * gains) * np.hanning(samples) ** 0.5)
    audio = np.concatenate(sounds)
    return audio + random.normal(0, random.uniform(0.5, 2.5), len(audio))


@functools.cache
def utterance(seed, number):
    random = np.random.default_rng([seed, number])
    words = ["".join(random.choice(list(FORMANTS), random.integers(1, 4))) for _ in range(random.integers(1, 7))]
    audio = torch.tensor(say(" ".join(words), random), dtype=torch.float32)
    spectrum = torch.stft(audio, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True)
    return spectrum.abs().log1p().T - 2.5, " ".join(words)


class Utterances(torch.utils.data.Dataset):
    """Spectrograms with their transcripts. `frames` has their lengths, from which batches are drawn."""

    def __init__(self, count: int, seed: int):
        self.rows = [utterance(seed, number) for number in range(count)]
        self.frames = [len(features) for features, _ in self.rows]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def pad(rows):
    features, texts = zip(*rows, strict=True)
    frames = torch.tensor([len(each) for each in features])
    return {"features": nn.utils.rnn.pad_sequence(features, batch_first=True), "frames": frames, "texts": list(texts)}


class Recognizer(distrain.Task):
    def __init__(self, width: int = 48):
        super().__init__()
        self.first = nn.Conv1d(WINDOW // 2 + 1, width, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(nn.Conv1d(width, width, 5, padding=2) for _ in range(3))
        self.last = nn.Linear(width, len(LETTERS))

    def forward(self, batch):
        """Each letter's log-probability at every second frame, and how many of those each row has."""
        hidden, lengths = F.gelu(self.first(batch["features"].mT)), (batch["frames"] + 1) // 2
        real = torch.arange(hidden.shape[2], device=hidden.device) < lengths[:, None, None]
        for block in self.blocks:
            hidden = hidden + F.gelu(block(hidden * real))  # masked, so that a row's result does not follow its padding
        return self.last(hidden.mT).log_softmax(2), lengths

    def loss(self, batch, ctx):
        scores, lengths = self(batch)
        letters = torch.tensor([LETTERS.index(letter) for letter in "".join(batch["texts"])], device=scores.device)
        counts = torch.tensor([len(text) for text in batch["texts"]])
        total = F.ctc_loss(scores.transpose(0, 1), letters, lengths, counts, reduction="sum")
        return distrain.Mean(total, len(letters))

    def transcribe(self, batch):
        scores, lengths = self(batch)
        paths = [row[:length].unique_consecutive() for row, length in zip(scores.argmax(2), lengths, strict=True)]
        return ["".join(LETTERS[number] for number in path.tolist() if number) for path in paths]


def edit_distance(heard, said):
    costs = list(range(len(said) + 1))
    for row, word in enumerate(heard, 1):
        above, costs = costs, [row]
        for column, wanted in enumerate(said):
            costs.append(min(above[column] + (word != wanted), above[column + 1] + 1, costs[column] + 1))
    return costs[-1]


class WordErrorRate(distrain.Callback):
    """Each worker decodes its share of the validation set, and the `Mean` adds up their errors and words."""

    def on_validation(self, state, metrics):
        errors = words = 0
        for batch in state.valid_batches():
            for heard, said in zip(state.task.transcribe(batch), batch["texts"], strict=True):
                errors += edit_distance(heard.split(), said.split())
                words += len(said.split())
        return {"wer": distrain.Mean(errors, words)}
