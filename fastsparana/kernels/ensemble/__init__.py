"""CPU kernels for stacks of members: chains of dense layers, embeddings, dropout and Adam."""
