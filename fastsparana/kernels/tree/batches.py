"""The index arrays of a batch of trees. As array operations they outlast the RvNN itself."""

import numpy as np

from fastsparana.kernels.jit import jit


@jit
def gather_nodes(indices: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the nodes of the trees at `indices`, and where each root is among those."""
    roots, total = np.empty(len(indices), np.int64), 0
    for i, tree in enumerate(indices):
        total += starts[tree + 1] - starts[tree]
        roots[i] = total - 1
    nodes, filled = np.empty(total, np.int64), 0
    for tree in indices:
        for node in range(starts[tree], starts[tree + 1]):
            nodes[filled] = node
            filled += 1
    return nodes, roots


@jit
def _number_words(nodes: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct words of `nodes` in increasing order, and a table whose entry for each is its position."""
    largest = 0
    for node in nodes:
        largest = max(largest, words[node])
    # One bit for each word, so that finding those that are set costs little even in a large vocabulary.
    present = np.zeros(largest // 16 + 1, np.uint16)
    for node in nodes:
        if words[node] >= 0:
            present[words[node] // 16] |= 1 << (words[node] % 16)
    distinct, table, count = np.empty(len(nodes), np.int64), np.empty(largest + 1, np.int32), 0
    for group, bits in enumerate(present):
        for bit in range(16 if bits else 0):
            if bits >> bit & 1:
                distinct[count], table[16 * group + bit] = 16 * group + bit, count
                count += 1
    return distinct[:count], table


@jit
def lay_out(nodes: np.ndarray, words: np.ndarray, levels: np.ndarray, steps_up: np.ndarray) -> tuple:
    """The distinct words, each node's row, and the fields of `LevelLayout`. A node's parent is `steps_up` further on."""
    distinct, table = _number_words(nodes, words)
    n_words, height = len(distinct), 0
    for node in nodes:
        height = max(height, levels[node])
    level_starts = np.zeros(height + 1, np.int64)
    for node in nodes:
        level_starts[levels[node]] += 1
    level_starts[0] = n_words
    for level in range(height):
        level_starts[level + 1] += level_starts[level]

    n_parents, next_rows = level_starts[-1] - n_words, level_starts.copy()
    rows, parent_words = np.empty(len(nodes), np.int64), np.empty(n_parents, np.int64)
    for i, node in enumerate(nodes):
        rows[i] = table[words[node]] if words[node] >= 0 else -1
        if levels[node]:
            row = next_rows[levels[node] - 1]
            next_rows[levels[node] - 1] += 1
            parent_words[row - n_words], rows[i] = rows[i], row

    child_starts, is_binary = np.zeros(n_parents + 1, np.int64), True
    for i, node in enumerate(nodes):
        if steps_up[node]:
            child_starts[rows[i + steps_up[node]] - n_words + 1] += 1
    for parent in range(n_parents):
        is_binary &= child_starts[parent + 1] == 2 and parent_words[parent] < 0
        child_starts[parent + 1] += child_starts[parent]
    children, next_edges = np.empty(child_starts[-1], np.int64), child_starts.copy()
    for i, node in enumerate(nodes):
        if steps_up[node]:
            parent = rows[i + steps_up[node]] - n_words
            children[next_edges[parent]] = rows[i]
            next_edges[parent] += 1
    return distinct, rows, level_starts, child_starts, children, parent_words, is_binary
