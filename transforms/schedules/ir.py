"""All that a lowering needs to know about schedules."""

from fntrainer.transforms.schedules.actions import Action, Event, Pair
from fntrainer.transforms.schedules.generators import GENERATORS
from fntrainer.transforms.schedules.schedule import Schedule
from fntrainer.transforms.schedules.timeline import Timeline

__all__ = ["GENERATORS", "Action", "Event", "Pair", "Schedule", "Timeline"]
