from .flat import FlatModel as FlatModel
from .flat import Weights as Weights
