"""A run's settings. `load` composes new ones, and `amend` changes stored ones.

The names here are for declaring the settings of a part of your own.
"""

from pipeline.settings.base import Count, Fixed, Natural, NonNegative, Positive, Share, Steerable

__all__ = ["Count", "Fixed", "Natural", "NonNegative", "Positive", "Share", "Steerable"]
