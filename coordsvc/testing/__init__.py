"""The types of the pytest plugin's fixtures."""

from coordsvc.chaos.record.history import RoundView
from coordsvc.testing._cluster import Cluster
from coordsvc.testing._coordinator import Coordinator
from coordsvc.testing._process import Process

__all__ = ["Cluster", "Coordinator", "Process", "RoundView"]
