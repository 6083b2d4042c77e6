"""The loaders, on made-up files and a server on this machine."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from stepadapt.bench import data

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(6, 28, 28, 1), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 3, 4, 9], np.uint8)
IMAGES, NAMES = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def expect(monkeypatch, name, split, **changes):
    source = dataclasses.replace(data.SOURCES[name][split], **changes)
    monkeypatch.setitem(data.SOURCES[name], split, source)


def assert_holds(found, x, y):
    order = np.argsort(found.y)
    np.testing.assert_array_equal(found.x[order], x)
    np.testing.assert_array_equal(found.y[order], y)


@pytest.fixture
def publisher(tmp_path_factory, monkeypatch):
    """The folder that a local server publishes as MNIST."""
    folder = tmp_path_factory.mktemp("published")
    (folder / IMAGES).write_bytes(gzip.compress(bytes(16) + GREY.tobytes()))
    (folder / NAMES).write_bytes(gzip.compress(bytes(8) + LABELS.tobytes()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files = {
            f"mnist/{f}": f"http://127.0.0.1:{server.server_port}/{f}" for f in (IMAGES, NAMES)
        }
        checksum = data._in_content_order(GREY, LABELS)[1]
        expect(monkeypatch, "mnist", "train", files=files, checksum=checksum)
        yield folder
        server.shutdown()


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_downloads_once(publisher, tmp_path):
    assert_holds(data.load("mnist", folder=tmp_path), GREY, LABELS)
    assert files_in(tmp_path) == [IMAGES, NAMES]
    (publisher / IMAGES).unlink()
    data._load.cache_clear()
    assert_holds(data.load("mnist", folder=tmp_path), GREY, LABELS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "Could not download"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "cut off"),
        (lambda file: file.write_bytes(gzip.compress(bytes(16 + GREY.size))), "wrong checksum"),
    ],
)
def test_a_bad_download_is_named_and_not_kept(publisher, tmp_path, damage, cause):
    damage(publisher / IMAGES)
    with pytest.raises(data.DataError, match=cause) as error:
        data.load("mnist", folder=tmp_path)
    assert f"at '{tmp_path / 'mnist' / IMAGES}'" in str(error.value)
    assert files_in(tmp_path) == []


def test_a_bad_local_file_is_named_and_left_alone(publisher, tmp_path):
    (tmp_path / "mnist.npz").write_bytes(b"PK half a file")
    with pytest.raises(data.DataError, match=r"mnist\.npz' is cut off"):
        data.load("mnist", folder=tmp_path)
    assert files_in(tmp_path) == ["mnist.npz"]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (GREY[::-1, ..., 0], LABELS[::-1]),
        (GREY, LABELS[:, None]),
        (GREY.reshape(6, 784), LABELS),
        (GREY.reshape(6, 1, 28, 28), LABELS.astype(np.int64)),
        (np.asfortranarray(GREY.reshape(6, 784), np.float64), LABELS.astype(str)),
    ],
    ids=["reordered", "column", "flat", "channels first", "floats and strings"],
)
def test_an_npz_as_users_save_it_reads_like_the_publishers_files(publisher, tmp_path, x, y):
    published = data.load("mnist", folder=tmp_path / "downloaded")
    np.savez(tmp_path / "mnist.npz", x_train=x, y_train=y)
    for found, expected in zip(data.load("mnist", folder=tmp_path), published, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("x", [COLOUR.reshape(6, -1), COLOUR.transpose(0, 3, 1, 2)])
def test_colour_images_may_be_flat_or_have_their_channels_first(x, tmp_path, monkeypatch):
    expect(monkeypatch, "cifar10", "test", checksum=data._in_content_order(COLOUR, LABELS)[1])
    np.savez(tmp_path / "cifar10.npz", x_test=x, y_test=LABELS)
    assert_holds(data.load("cifar10", "test", tmp_path), COLOUR, LABELS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": GREY / 255}, "x_train from 0 to 1, which must be unscaled whole numbers"),
        ({"x_train": GREY.astype(int) + 256}, "x_train from 256 to 511"),
        ({"x_train": GREY.reshape(6, 14, 56)}, r"x_train of shape \(6, 14, 56\)"),
        ({"y_train": np.eye(10)[LABELS]}, "not one class index for each image"),
        ({"y_train": None, "labels": LABELS}, "has no y_train, only x_train, labels"),
        ({"y_train": LABELS[::-1]}, "wrong checksum"),
    ],
)
def test_any_other_npz_is_refused_with_its_cause(publisher, tmp_path, changes, cause):
    arrays = {"x_train": GREY, "y_train": LABELS} | changes
    np.savez(tmp_path / "mnist.npz", **{name: x for name, x in arrays.items() if x is not None})
    with pytest.raises(data.DataError, match=rf"mnist\.npz' .*{cause}"):
        data.load("mnist", folder=tmp_path)


@pytest.mark.parametrize(
    ("classes", "members"), [(10, ["data_batch_1", "test_batch"]), (100, ["train", "test"])]
)
def test_cifar(classes, members, tmp_path, monkeypatch):
    labels = np.stack([LABELS + 1, LABELS], axis=1)[:, 1 if classes == 10 else 0 :]
    rows = np.concatenate([labels, COLOUR.transpose(0, 3, 1, 2).reshape(6, -1)], axis=1)
    with tarfile.open(tmp_path / f"cifar-{classes}-binary.tar.gz", "w:gz") as archive:
        for name, part in zip(members, (rows[:4], rows[4:]), strict=True):
            member = tarfile.TarInfo(f"cifar/{name}.bin")
            member.size = part.size
            archive.addfile(member, io.BytesIO(part.tobytes()))
    for split, part in (("train", slice(4)), ("test", slice(4, None))):
        checksum = data._in_content_order(COLOUR[part], LABELS[part])[1]
        expect(monkeypatch, f"cifar{classes}", split, checksum=checksum)
        assert_holds(data.load(f"cifar{classes}", split, tmp_path), COLOUR[part], LABELS[part])


def test_svhn_is_checked_and_calls_zero_ten(tmp_path, monkeypatch):
    (tmp_path / "svhn").mkdir()
    content = {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.where(LABELS == 0, 10, LABELS)[:, None]}
    scipy.io.savemat(file := tmp_path / "svhn" / "train_32x32.mat", content)
    with pytest.raises(data.DataError, match="wrong checksum"):
        data.load("svhn", folder=tmp_path)
    expect(monkeypatch, "svhn", "train", checksum=hashlib.sha256(file.read_bytes()).hexdigest())
    assert_holds(data.load("svhn", folder=tmp_path), COLOUR, LABELS)


def test_an_npz_stands_in_for_svhn(tmp_path):
    np.savez(tmp_path / "svhn.npz", x_train=COLOUR, y_train=LABELS)
    assert_holds(data.load("svhn", folder=tmp_path), COLOUR, LABELS)


def test_text_saved_on_windows_reads_the_same(tmp_path):
    (clean := tmp_path / "clean").write_bytes(b"To be,\nor not\n")
    (windows := tmp_path / "windows").write_bytes(b"\xef\xbb\xbfTo be,\r\nor not\r\n")
    assert data._read_text([clean], "train") == data._read_text([windows], "train")


def test_a_csv_files_checksum_depends_on_its_values_and_not_their_order(tmp_path, monkeypatch):
    checksum = hashlib.sha256(b"[(1, 31, 2.5), (2, 7, 4.0)]").hexdigest()
    expect(monkeypatch, "movielens", "train", checksum=checksum)
    path = tmp_path / "movielens.csv"
    path.write_text('title,rating,movieId,userId\n"A, B",4,7,2\nC,3.5,31,1\n')
    with pytest.raises(data.DataError, match="wrong checksum"):
        data.load("movielens", folder=tmp_path)
    path.write_text(path.read_text().replace("3.5", "2.5"))
    columns = {name: x.tolist() for name, x in data.load("movielens", folder=tmp_path).items()}
    assert columns == {"userId": [1, 2], "movieId": [31, 7], "rating": [2.5, 4.0]}


def test_a_graph_is_read_from_its_csr_arrays(tmp_path, monkeypatch):
    matrices = {"adj": np.array([[0, 1], [0, 0]]), "attr": np.array([[1, 0, 1], [0, 1, 0]])}
    arrays = {
        f"{prefix}_{part}": getattr(scipy.sparse.csr_array(matrix), part)
        for prefix, matrix in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    np.savez(tmp_path / "cora.npz", labels=[3, 1], **arrays)
    checksum = hashlib.sha256((tmp_path / "cora.npz").read_bytes()).hexdigest()
    expect(monkeypatch, "cora", "train", checksum=checksum)
    graph = data.load("cora", folder=tmp_path)
    np.testing.assert_array_equal(graph.edges.toarray(), matrices["adj"])
    np.testing.assert_array_equal(graph.features.toarray(), matrices["attr"])
    assert graph.labels.tolist() == [3, 1]
