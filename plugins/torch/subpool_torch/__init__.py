"""subpool as PyTorch's CUDA allocator.

import subpool_torch
subpool_torch.enable()  # before any CUDA tensor
"""

from ._enable import enable
from ._growable import Growable
from ._pool import Pool

__all__ = ["Growable", "Pool", "enable"]
