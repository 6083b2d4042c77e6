"""Graph convolutional networks (Kipf and Welling 2017)."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import scipy.sparse

from stepadapt.bench import data
from stepadapt.bench.task import Task, Tree
from stepadapt.bench.tasks import datasets, parts

SparseArray = Any  # SciPy's sparse arrays have no usable type annotations

_DROPOUT_RATE, _L2_STRENGTH = 0.5, 5e-4  # the paper's values


def multiply_sparse(matrix: SparseArray, x: jax.Array) -> jax.Array:
    """Returns `matrix @ x` for a constant `matrix` in COO format."""
    terms = matrix.data.astype(np.float32)[:, None] * x[matrix.col]
    return jax.ops.segment_sum(terms, matrix.row, matrix.shape[0])


def normalize_adjacency(edges: SparseArray) -> SparseArray:
    """Returns `D^-½ A D^-½`, where `A` has `edges` in both directions and a self-loop per node."""
    adjacency = (edges + edges.T + scipy.sparse.eye_array(edges.shape[0])) > 0
    scale = scipy.sparse.diags_array(adjacency.sum(1) ** -0.5)
    return scipy.sparse.coo_array(scale @ adjacency @ scale)


class GCN(nn.Module):
    """Two graph convolutions over the whole graph. Returns the logits of the given nodes."""

    adjacency: SparseArray
    features: SparseArray
    width: int
    class_count: int

    @nn.compact
    def __call__(self, nodes: jax.Array, train: bool) -> jax.Array:
        init = nn.initializers.glorot_uniform()
        kernel = self.param("kernel", init, (self.features.shape[1], self.width))
        x = nn.relu(multiply_sparse(self.adjacency, multiply_sparse(self.features, kernel)))
        x = nn.Dropout(_DROPOUT_RATE, deterministic=not train)(x)
        x = nn.Dense(self.class_count, kernel_init=init)(x)
        return multiply_sparse(self.adjacency, x)[nodes]


def build_node_classifier(rows: int, width: int) -> Task:
    """Classifies Cora's papers by topic, with full-batch training on `rows` labelled nodes."""
    edges, features, labels = data.load("cora")
    features = scipy.sparse.coo_array(features / features.sum(1)[:, None])
    model = GCN(normalize_adjacency(edges), features, width, int(labels.max()) + 1)
    splits = datasets.split(np.arange(len(labels), dtype=np.int32), labels)

    def compute_penalty(params: Tree) -> jax.Array:
        return parts.l2_penalty(_L2_STRENGTH)(params["kernel"])

    return parts.supervised(
        model, parts.cross_entropy, datasets.first_rows(splits, rows), rows, penalty=compute_penalty
    )
