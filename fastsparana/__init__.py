"""Plug-ins that make fastai training cheaper: ensembles, stochastic backpropagation, sparse layers and tree batching"""

__version__ = "0.2.0"

from fastsparana.core.migration.names import answer_for_stored_names

answer_for_stored_names()
