"""A job's settings, under verl's key names."""

from .reading import read_config
from .schema import Config

__all__ = ["Config", "read_config"]
