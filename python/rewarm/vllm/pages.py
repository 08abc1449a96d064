"""Fresh memory for a model on the host, whose page faults cost as much as filling it."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from rewarm._native import fault_in, prefer_huge_pages

_FEW_CORES = 3


@contextlib.contextmanager
def filling(model: torch.nn.Module) -> Iterator[None]:
    """Speeds up the copies that are made meanwhile into the model's parameters on the host."""
    # Other kinds, such as torchao's, have no plain memory of their own.
    plain = [it.data for it in model.parameters() if type(it.data) is torch.Tensor]
    on_host = [
        it for it in plain if it.layout is torch.strided and it.is_cpu and it.is_contiguous()
    ]
    for tensor in on_host:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    helper = threading.Thread(target=_fault_in, args=[on_host], name="rewarm-pages")
    del plain, on_host
    helper.start()
    threads = torch.get_num_threads()
    is_cramped = 1 < threads <= _FEW_CORES and len(os.sched_getaffinity(0)) <= _FEW_CORES
    try:
        # PyTorch's threads spin while they wait for each other, on the cores that we decode on.
        # vLLM's CPU worker makes `torch.set_num_threads` do nothing, so that the count stays as
        # it has bound it. It is the same again afterwards.
        if is_cramped:
            torch._C.set_num_threads(1)
        yield
    finally:
        if is_cramped:
            torch._C.set_num_threads(threads)
        helper.join()


def _fault_in(tensors: list[torch.Tensor]) -> None:
    spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    fault_in(spans)
