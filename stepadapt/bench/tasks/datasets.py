"""The data sets, cut down and scaled for tasks that take seconds."""

import collections
import functools
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import sklearn.datasets
from numpy.typing import ArrayLike

from stepadapt.bench import data

Pair = tuple[np.ndarray, np.ndarray]
Splits = tuple[Pair, Pair]

VOCABULARY = 65  # the distinct characters of Tiny Shakespeare
_HELD_OUT = 8192  # half to select on and half to report


def split(x: np.ndarray, y: np.ndarray) -> Splits:
    """Shuffles the rows, and holds some out for validation."""
    order = np.random.default_rng(0).permutation(len(x))
    held_out, train = np.split(order, [min(len(x) // 3, _HELD_OUT)])
    return (x[train], y[train]), (x[held_out], y[held_out])


def _small_images(name: str, part: str, rows: int) -> Pair:
    x, y = (array[:rows] for array in data.load(name, part))
    side = x.shape[1] // 2
    return x.reshape(len(x), side, 2, side, 2, -1).mean((2, 4), dtype=np.float32) / 255, y


@functools.cache
def supervised(name: str) -> Splits:
    """Training and validation pairs. MNIST, Fashion-MNIST and CIFAR-10 are pooled 2×2."""
    if name in ("mnist", "fashion-mnist", "cifar10"):
        return _small_images(name, "train", 30_000), _small_images(name, "test", _HELD_OUT)
    if name == "a9a":
        x, y = data.load("a9a")
    elif name == "digits":
        x, y = map(np.asarray, sklearn.datasets.load_digits(return_X_y=True))
        x = x / 16
    else:
        x, y = map(np.asarray, sklearn.datasets.load_diabetes(return_X_y=True, scaled=False))
        return split(x.astype(np.float32), y[:, None].astype(np.float32))
    return split(x.astype(np.float32), y.astype(np.int32))


def unlabelled(name: str) -> Splits:
    """Flat inputs as their own targets."""
    train, held_out = (x.reshape(len(x), -1) for x, _ in supervised(name))
    return (train, train), (held_out, held_out)


@functools.cache
def characters() -> np.ndarray:
    """Tiny Shakespeare as indices into its alphabet."""
    codes = np.frombuffer(data.load("shakespeare").encode(), np.uint8)
    return np.unique(codes, return_inverse=True)[1].astype(np.int32)


def in_rows(tokens: ArrayLike, length: int) -> np.ndarray:
    """A text cut into rows, less what is left over."""
    text = np.asarray(tokens, np.int32)
    return text[: len(text) // length * length].reshape(-1, length)


def padded(rows: Iterable[list[int]], length: int) -> np.ndarray:
    """Rows cut to one length, or filled up to it with zeros."""
    return np.array([[*row, *[0] * length][:length] for row in rows], np.int32)


def next_characters(length: int) -> Splits:
    """Passages of `length` characters, and the same passages one character on."""
    rows = in_rows(characters(), length + 1)
    return split(rows[:, :-1], rows[:, 1:])


def patches(side: int) -> np.ndarray:
    """The distinct square patches of a grey photograph, as flat rows of levels from 0 to 255."""
    image = np.asarray(sklearn.datasets.load_sample_image("china.jpg"))[:424, :, 1]
    tiles = image.reshape(424 // side, side, -1, side).transpose(0, 2, 1, 3)
    return tiles.reshape(-1, side * side)


def first_rows(splits: Splits, rows: int | None) -> Splits:
    """The splits with only so many rows to train on."""
    (x, y), held_out = splits
    return (x[:rows], y[:rows]), held_out


def long_tail(rng: np.random.Generator, choices: int, size: int | tuple[int, ...]) -> np.ndarray:
    """Indices by Zipf's law, whose ten commonest are about equally common."""
    weights = 1 / (np.arange(choices) + 10)
    return rng.choice(choices, size, p=weights / weights.sum()).astype(np.int32)


def words(text: str) -> list[str]:
    """The text's words, in lower case."""
    return re.findall(r"[a-z']+", text.lower())


def ranks(items: Iterable[Hashable]) -> dict[Any, int]:
    """Numbers the distinct items, from the commonest on."""
    return {item: i for i, (item, _) in enumerate(collections.Counter(items).most_common())}


def spoken_lines(speakers: int) -> tuple[list[str], np.ndarray]:
    """The lines of Tiny Shakespeare's commonest speakers, and who says each."""
    speeches = [speech.strip().split("\n") for speech in data.load("shakespeare").split("\n\n")]
    lines = [(speaker, line) for speaker, *said in speeches for line in said]
    rank = ranks(speaker for speaker, _ in lines)
    kept = [(line, rank[speaker]) for speaker, line in lines if rank[speaker] < speakers]
    return [line for line, _ in kept], np.array([who for _, who in kept], np.int32)
