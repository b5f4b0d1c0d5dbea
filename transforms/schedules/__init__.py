"""Pipeline schedules as data: for each rank, the order of its forward and backward passes."""

from fntrainer.transforms.schedules.generators import (
    dualpipev,
    gpipe,
    interleaved,
    one_f_one_b,
    zb_h1,
    zbv,
)
from fntrainer.transforms.schedules.schedule import Schedule

__all__ = ["Schedule", "dualpipev", "gpipe", "interleaved", "one_f_one_b", "zb_h1", "zbv"]
