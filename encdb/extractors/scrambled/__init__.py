"""Search over scrambled photos: the client scrambles pixels, and a host runs the network.

Importing this package loads no torch. Only `train` and `HostModel.load` need it.
"""

from encdb.extractors.scrambled.client import HybridDenseNet, Scrambled, VitEir, from_model
from encdb.extractors.scrambled.host_model import HostModel
from encdb.extractors.scrambled.training import Progress, train

__all__ = ["HostModel", "HybridDenseNet", "Progress", "Scrambled", "VitEir", "from_model", "train"]
