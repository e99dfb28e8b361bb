"""Engines that run a learning process."""

from tff_ad.execution.engine import Engine
from tff_ad.execution.local import LocalEngine
from tff_ad.execution.stock import StockEngine

__all__ = ["Engine", "LocalEngine", "StockEngine"]
