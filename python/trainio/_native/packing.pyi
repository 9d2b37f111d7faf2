import numpy as np
from numpy.typing import NDArray

__all__ = ["plan_packs"]

def plan_packs(
    lengths: NDArray[np.uint32], pack_size: int, algorithm: str, seed: int
) -> tuple[NDArray[np.uint32], NDArray[np.uint32], int]: ...
