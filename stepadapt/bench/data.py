"""Public data sets, downloaded once or read from a local folder.

The folder is `$STEPADAPT_DATA`, or the user's cache. Checksums are taken over the decoded
content, whatever its order, and rows come back in an order that the content alone decides. So
the publisher's files, a repackaged copy and an `.npz` all give the same training runs. Only for
SVHN, Cora and pretrained weights is the checksum that of the file.
"""

import csv
import dataclasses
import functools
import gzip
import hashlib
import math
import os
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
from sklearn.datasets import load_svmlight_file

FOLDER_VARIABLE = "STEPADAPT_DATA"

_GREY, _COLOUR = (28, 28, 1), (32, 32, 3)


class DataError(ValueError):
    """A data file is missing, cut off or not the expected one."""


class Labelled(NamedTuple):
    """Inputs and integer labels. Images are `uint8`, shaped (rows, height, width, channels)."""

    x: np.ndarray
    y: np.ndarray


class Graph(NamedTuple):
    """A sparse adjacency matrix, and each node's sparse features and integer label."""

    edges: scipy.sparse.csr_array
    features: scipy.sparse.csr_array
    labels: np.ndarray


def _in_content_order(x: np.ndarray, y: np.ndarray) -> tuple[Labelled, str]:
    """Sorts rows by their hash, which shuffles them, and returns the checksum of the whole."""
    x, y = np.ascontiguousarray(x), y.astype(np.uint8).ravel()
    hashes = [
        hashlib.sha256(row.tobytes() + label.tobytes()).digest()
        for row, label in zip(x, y, strict=True)
    ]
    order = sorted(range(len(y)), key=hashes.__getitem__)
    checksum = hashlib.sha256(b"".join(hashes[i] for i in order)).hexdigest()
    return Labelled(x[order], y[order].astype(np.int32)), checksum


def _read_idx(paths: Sequence[Path], split: str) -> tuple[Labelled, str]:
    images, labels = (gzip.decompress(path.read_bytes()) for path in paths)
    x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, *_GREY)
    return _in_content_order(x, np.frombuffer(labels, np.uint8, offset=8))


def _read_cifar(label_bytes: int, paths: Sequence[Path], split: str) -> tuple[Labelled, str]:
    with tarfile.open(paths[0]) as archive:
        content = b"".join(
            file.read()
            for member in archive
            if member.name.endswith(".bin")
            and Path(member.name).name.startswith("test") == (split == "test")
            and (file := archive.extractfile(member))
        )
    rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
    x = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _in_content_order(x, rows[:, label_bytes - 1])


def _read_svhn(paths: Sequence[Path], split: str) -> tuple[Labelled, str]:
    content = scipy.io.loadmat(paths[0])
    x, y = content["X"].transpose(3, 0, 1, 2), content["y"] % 10  # 10 is digit 0
    return _in_content_order(x, y)[0], hashlib.sha256(paths[0].read_bytes()).hexdigest()


def _read_npz(shape: tuple[int, ...], paths: Sequence[Path], split: str) -> tuple[Labelled, str]:
    names = f"x_{split}", f"y_{split}"
    with np.load(paths[0]) as content:
        if missing := [name for name in names if name not in content]:
            raise DataError(f"has no {' or '.join(missing)}, only {', '.join(content)}")
        x, y = (_as_bytes(name, content[name]) for name in names)
    height, width, channels = shape
    if x.shape[1:] == (channels, height, width):
        x = x.transpose(0, 2, 3, 1)
    if [n for n in x.shape[1:] if n != 1] not in ([n for n in shape if n != 1], [math.prod(shape)]):
        raise DataError(f"has {names[0]} of shape {x.shape}, whose rows are not {shape} images")
    if y.size != len(x):
        raise DataError(f"has {names[1]} of shape {y.shape}, not one class index for each image")
    return _in_content_order(x.reshape(-1, *shape), y)


def _as_bytes(name: str, array: np.ndarray) -> np.ndarray:
    values = array.astype(np.float32)  # exact for bytes, and it reads labels that are digit strings
    if not np.all((values >= 0) & (values <= 255) & (values == values.round())):
        raise DataError(
            f"has {name} from {values.min():g} to {values.max():g}, which must be unscaled whole "
            "numbers from 0 to 255"
        )
    return values.astype(np.uint8)


def _read_libsvm(paths: Sequence[Path], split: str) -> tuple[Labelled, str]:
    x, y, *_ = load_svmlight_file(str(paths[0]), n_features=123)
    return _in_content_order(x.toarray().astype(np.uint8), y > 0)  # pyright: ignore


def _read_csv(
    column_types: Mapping[str, type], paths: Sequence[Path], split: str
) -> tuple[dict[str, np.ndarray], str]:
    with paths[0].open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(
            tuple(parse(record[name]) for name, parse in column_types.items())
            for record in csv.DictReader(file)
        )
    columns = dict(zip(column_types, map(np.array, zip(*rows, strict=True)), strict=True))
    return columns, hashlib.sha256(repr(rows).encode()).hexdigest()


def _read_graph(paths: Sequence[Path], split: str) -> tuple[Graph, str]:
    with np.load(paths[0]) as content:
        edges, features = (
            scipy.sparse.csr_array(
                tuple(content[f"{prefix}_{part}"] for part in ("data", "indices", "indptr")),
                shape=tuple(content[f"{prefix}_shape"]),
            )
            for prefix in ("adj", "attr")
        )
        graph = Graph(edges, features, content["labels"].astype(np.int32))
    return graph, hashlib.sha256(paths[0].read_bytes()).hexdigest()


def _read_text(paths: Sequence[Path], split: str) -> tuple[str, str]:
    text = paths[0].read_text(encoding="utf-8-sig")
    return text, hashlib.sha256(text.encode()).hexdigest()


def _read_weights(paths: Sequence[Path], split: str) -> tuple[dict[str, np.ndarray], str]:
    import safetensors.numpy

    content = paths[0].read_bytes()
    return safetensors.numpy.load(content), hashlib.sha256(content).hexdigest()


@dataclasses.dataclass(frozen=True)
class Source:
    """One split of a data set: its files by local name and URL, and its content's checksum."""

    files: Mapping[str, str]
    read: Callable[[Sequence[Path], str], tuple[Any, str]]
    checksum: str | None
    shape: tuple[int, int, int] | None = None  # of an image, if the rows are images


def _idx(name: str, url: str, train: str, test: str) -> dict[str, Source]:
    def source(prefix: str, checksum: str) -> Source:
        files = [f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz"]
        return Source({f"{name}/{file}": url + file for file in files}, _read_idx, checksum, _GREY)

    return {"train": source("train", train), "test": source("t10k", test)}


def _cifar(classes: int, label_bytes: int, **checksums: str) -> dict[str, Source]:
    file = f"cifar-{classes}-binary.tar.gz"
    files = {file: f"https://www.cs.toronto.edu/~kriz/{file}"}
    read = functools.partial(_read_cifar, label_bytes)
    return {split: Source(files, read, checksum, _COLOUR) for split, checksum in checksums.items()}


def _single(file: str, url: str, read: Callable[..., Any], checksum: str) -> dict[str, Source]:
    return {"train": Source({file: url}, read, checksum)}


def _svhn(**checksums: str) -> dict[str, Source]:
    url = "http://ufldl.stanford.edu/housenumbers"
    return {
        split: Source(
            {f"svhn/{split}_32x32.mat": f"{url}/{split}_32x32.mat"}, _read_svhn, checksum, _COLOUR
        )
        for split, checksum in checksums.items()
    }


_DISTILGPT2 = "https://huggingface.co/distilbert/distilgpt2/resolve/main"
_MINILM = "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main"
_RDATASETS = "https://vincentarelbundock.github.io/Rdatasets/csv"
_DIAMOND_COLUMNS = {
    **dict.fromkeys(("price", "carat", "depth", "table", "x", "y", "z"), float),
    **dict.fromkeys(("cut", "color", "clarity"), str),
}

SOURCES: dict[str, dict[str, Source]] = {
    "mnist": _idx(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        train="54e1ab866c9484947dd4821c52bb7a43938f555d6b046be6af55247f8e6ffc64",
        test="97b756d55950f1841ebd48df7379b9b2fc87a10d63e08d6213dad41d564e8508",
    ),
    "fashion-mnist": _idx(
        "fashion-mnist",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        train="fb88a2f5c1b590c907f860b47803d006e4fa7b276cdb551799af9d443accdff7",
        test="0b381379398a0943a88bf3864ff3f5177903dcf178030b4b74c495294b38fa7c",
    ),
    "cifar10": _cifar(
        10,
        label_bytes=1,
        train="6a3b2c04d0a79ce272dcdacaf0bc440275db5a8cbe3717521a28fada2ea0d2ed",
        test="65a6ffe079453e514083f99356b35e02cbfd581b4951e3937fae188974b79f39",
    ),
    "cifar100": _cifar(
        100,
        label_bytes=2,
        train="640c97a4012a8aebfcaf57fd82a33dd43b37d2e397a02cb9b0a3d89e6d6d936d",
        test="a6a97df7b61bc7420bc44268696e8963d33129bc050978f2a63d8fe3420989fa",
    ),
    # The checksums of the files, as TensorFlow Datasets lists them.
    "svhn": _svhn(
        train="435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        test="cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
    ),
    "a9a": _single(
        "a9a.libsvm",
        "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/a9a",
        _read_libsvm,
        "fe42d1ee7f45fe1d406de4809fab849ba05d512701ef1b590549bf5b95a47bbb",
    ),
    "diamonds": _single(
        "diamonds.csv",
        f"{_RDATASETS}/ggplot2/diamonds.csv",
        functools.partial(_read_csv, _DIAMOND_COLUMNS),
        "e248311867e7b9495ca888ff26042ffb6b355f5bdaf86b24e548dc0b8bcebe51",
    ),
    "movielens": _single(
        "movielens.csv",
        f"{_RDATASETS}/dslabs/movielens.csv",
        functools.partial(_read_csv, {"userId": int, "movieId": int, "rating": float}),
        "78194423a27d0731e85b781d8ab002595abb298ad667168dcceae3379bd8941c",
    ),
    "cora": _single(
        "cora.npz",
        "https://raw.githubusercontent.com/danielzuegner/nettack/master/data/cora.npz",
        _read_graph,
        "398a5c8f949a4f2a3c8fb248f777d2756c654de714762d6a18c04eaa19a96271",
    ),
    "shakespeare": _single(
        "tinyshakespeare.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        _read_text,
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "distilgpt2": _single(
        "distilgpt2/model.safetensors",
        f"{_DISTILGPT2}/model.safetensors",
        _read_weights,
        "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
    ),
    "distilgpt2-tokenizer": _single(
        "distilgpt2/tokenizer.json",
        f"{_DISTILGPT2}/tokenizer.json",
        _read_text,
        "8414cab924d8b9b33013f0d221c5862f365ee9be39c5c2bfae8a5a9e970478a6",
    ),
    "minilm": _single(
        "minilm/model.safetensors",
        f"{_MINILM}/model.safetensors",
        _read_weights,
        "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
    ),
    "minilm-tokenizer": _single(
        "minilm/tokenizer.json",
        f"{_MINILM}/tokenizer.json",
        _read_text,
        "be50c3628f2bf5bb5e3a7f17b1f74611b2561a3a27eeab05e5aa30f411572037",
    ),
    "bert-tiny": _single(
        "bert-tiny/model.safetensors",
        "https://huggingface.co/google/bert_uncased_L-2_H-128_A-2/resolve/main/model.safetensors",
        _read_weights,
        "7fb69ad9f6866d8983183c930e33828f326470bf6ad8bbb2ad4ed957a92e9414",
    ),
    "resnet18": _single(
        "resnet18.safetensors",
        "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors",
        _read_weights,
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}


def data_folder() -> Path:
    """The folder that data is read from and downloaded to."""
    import pooch  # not at the top, nor is safetensors, so that `stepadapt speed` runs without them

    return Path(os.environ.get(FOLDER_VARIABLE) or pooch.os_cache("stepadapt")).expanduser()


def load(name: str, split: str = "train", folder: str | os.PathLike[str] | None = None) -> Any:
    """Returns one split of a data set, downloading it if the folder lacks it.

    Args:
        name: A key of `SOURCES`.
        split: `"train"` or, for images, `"test"`.
        folder: Where the files are; `data_folder()` by default. For images, `NAME.npz` with
            `x_train`, `y_train`, `x_test` and `y_test` stands in for the publisher's files.

    Returns:
        A `Labelled` or a `Graph`; for a text a string, and for a CSV file or a pretrained model a
        dict of arrays.

    Raises:
        DataError: A file cannot be downloaded, is cut off or has other content.
    """
    if split not in SOURCES.get(name, {}):
        known = ", ".join(f"{name} ({', '.join(splits)})" for name, splits in SOURCES.items())
        raise DataError(f"There is no split {split!r} of data set {name!r}. Choose from: {known}.")
    return _load(name, split, data_folder() if folder is None else Path(folder))


@functools.cache
def _load(name: str, split: str, folder: Path) -> Any:
    source = SOURCES[name][split]
    paths = [folder / file for file in source.files]
    advice = "Put a good copy of " + " and of ".join(
        f"{url} at '{folder / file}'" for file, url in source.files.items()
    )
    if source.shape and (packed := folder / f"{name}.npz").exists():
        # SVHN's checksum is that of the publisher's file, and says nothing of a repackaged copy.
        checksum = None if name == "svhn" else source.checksum
        source = Source(source.files, functools.partial(_read_npz, source.shape), checksum)
        return _read_checked(source, [packed], split, f"'{packed}'", "Replace or delete it")
    if all(path.exists() for path in paths):
        return _read_checked(source, paths, split, " or ".join(f"'{p}'" for p in paths), advice)

    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            staged = [
                path if path.exists() else _download(url, Path(staging, path.name))
                for path, url in zip(paths, source.files.values(), strict=True)
            ]
            what = "The download of " + " or ".join(source.files)
            content = _read_checked(source, staged, split, what, advice)
            for download, path in zip(staged, paths, strict=True):
                download.replace(path)
    except OSError as error:
        raise DataError(
            f"Could not download {' and '.join(source.files)} ({type(error).__name__}). {advice}, "
            f"or name a folder that has the data with --data or ${FOLDER_VARIABLE}."
        ) from error
    return content


def _download(url: str, path: Path) -> Path:
    import pooch

    pooch.HTTPDownloader(progressbar=True)(url, str(path), None)
    return path


def _read_checked(source: Source, paths: Sequence[Path], split: str, what: str, advice: str) -> Any:
    try:
        content, checksum = source.read(paths, split)
    except DataError as error:
        raise DataError(f"{what} {error}. {advice}.") from None
    except Exception as error:  # each decoder has exceptions of its own
        raise DataError(f"{what} is cut off or in another format ({error}). {advice}.") from error
    if source.checksum not in (None, checksum):
        raise DataError(f"{what} does not have the expected content (wrong checksum). {advice}.")
    return content
