"""How fast a worker computes, before the engine has run a step."""

import time

import torch

_MATRIX_SIDES = {"cpu": 384, "cuda": 2048}


def time_matrix_product(device: torch.device, dtype: torch.dtype) -> float:
    """The device's operations a second, at its best. It takes some milliseconds."""
    side, products = _MATRIX_SIDES[device.type], 1 if device.type == "cpu" else 8
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    fastest_seconds = float("inf")
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(products):
            product = torch.nn.functional.linear(matrix, matrix)
        product[0, 0].item()  # Waits for a GPU.
        fastest_seconds = min(fastest_seconds, time.perf_counter() - start)
    return 2 * side**3 * products / fastest_seconds
