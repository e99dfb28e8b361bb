from .distances import GeometricMedianFactory as GeometricMedianFactory
from .distances import MultiKrumFactory as MultiKrumFactory
from .order_statistics import MedianFactory as MedianFactory
from .order_statistics import TrimmedMeanFactory as TrimmedMeanFactory
from .private_mean import PrivateMeanFactory as PrivateMeanFactory
from .private_mean import with_fresh_noise as with_fresh_noise
from .q_fair import QFairFactory as QFairFactory
from .stacking import StackingFactory as StackingFactory
