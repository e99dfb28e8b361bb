from .engine import Engine as Engine
from .local import LocalEngine as LocalEngine
from .stock import StockEngine as StockEngine
