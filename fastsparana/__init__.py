"""Plug-ins that make fastai training cheaper: ensembles, stochastic backpropagation, sparse layers and tree batching"""

__version__ = "0.1.0"
