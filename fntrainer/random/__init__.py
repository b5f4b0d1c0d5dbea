"""Random numbers from explicit keys.

A draw is a function of its key and of each element's index in the whole result. So sharding,
microbatching and recomputation cannot change it, and neither can the device.
"""

from fntrainer.random._draws import bernoulli, categorical, dropout, normal, randint, uniform
from fntrainer.random._keys import fold_in, key, split
from fntrainer.random._seeded import seeded

__all__ = [
    "bernoulli",
    "categorical",
    "dropout",
    "fold_in",
    "key",
    "normal",
    "randint",
    "seeded",
    "split",
    "uniform",
]
