"""Two weak image ciphers, which leave enough in the clear for a host to extract features.

Neither keeps a photo from a host that tries: `encdb.audit` rebuilds much of it with no key.
"""

from encdb.crypto.perceptual.blocks import BlockScramble, block_histograms, uncolour
from encdb.crypto.perceptual.hybrid import STEPS, HybridCipher, unzigzag
from encdb.crypto.perceptual.pixels import as_pixels

__all__ = ["STEPS", "BlockScramble", "HybridCipher", "as_pixels", "block_histograms", "uncolour", "unzigzag"]
