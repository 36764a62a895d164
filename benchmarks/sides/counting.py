"""How every side counts its seconds and its weights."""

import math
import time
from pathlib import Path

import safetensors
import torch


class Clock:
    def __init__(self) -> None:
        self.ends: list[float] = []
        self._start = time.perf_counter()

    def read(self) -> list[float]:
        """Note the end of a step. Returns all the ends so far."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() - self._start)
        return self.ends


def trainable(network: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters() if weight.requires_grad)


def float32_weights(folder: Path) -> int:
    """How many weights the files of `folder` hold in float32."""
    count = 0
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            slices = map(file.get_slice, file.keys())
            count += sum(math.prod(s.get_shape()) for s in slices if s.get_dtype() == "F32")
    return count
