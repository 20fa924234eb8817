"""The collectives of a span on a device group. On CPUs its sums go through shared memory, which is far quicker."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from swarm.model.kernels import cpu
from swarm.model.parallel.mesh import Axis, Mesh


def _mailbox_bytes() -> int:
    return ctypes.c_int64.in_dll(cpu.kernels, "mailbox_bytes").value


def exchange_bytes(ranks: int, device: torch.device) -> int:
    """Return the size of the file that `SpanAxes` can share, which has a mailbox for each rank on each axis."""
    return 2 * ranks * _mailbox_bytes() if cpu.serves(device, torch.float32) else 0


class SpanAxis(Axis):
    """An axis that counts its collectives, and sums in the CPU kernels if it has `mailboxes`."""

    def __init__(self, axis: Axis, mailboxes: np.ndarray | None) -> None:
        super().__init__(axis._group, axis.rank, axis.size)
        self.collectives = 0
        self.exchange: int | None = None  # This is the address of a `KernelExchange`.
        self._mailboxes = mailboxes
        if mailboxes is not None and axis.size > 1:
            self._struct = cpu.KernelExchange(mailboxes.ctypes.data, axis.rank, axis.size)
            self.exchange = ctypes.addressof(self._struct)

    def sum(self, tensor: Tensor) -> Tensor:
        self.collectives += 1
        if not self.exchange or tensor.dtype != torch.float32:
            return super().sum(tensor)
        assert tensor.is_contiguous()
        cpu.kernels.sum_over_ranks(self.exchange, tensor.numel(), tensor.data_ptr(), None, tensor.data_ptr())
        return tensor

    def all_gather(self, own: Tensor) -> Tensor:
        if not self.exchange or own.dtype != torch.float32:
            self.collectives += 1
            return super().all_gather(own)
        whole = own.new_zeros(self.size, *own.shape)
        whole[self.rank] = own
        return self.sum(whole)

    def reduce_scatter(self, stacked: Tensor) -> Tensor:
        self.collectives += 1
        return super().reduce_scatter(stacked)

    def broadcast(self, tensor: Tensor) -> Tensor:
        self.collectives += 1
        return super().broadcast(tensor)


class SpanAxes:
    """One rank's axes: `tensor` for attention and MLPs, and `world` for experts. Building it waits for all ranks."""

    def __init__(self, mesh: Mesh, exchange_path: str | None = None) -> None:
        """`exchange_path` names a file with `exchange_bytes` of zeros, which every rank has mapped on return."""
        self.parallel = mesh.parallel
        self._device = mesh.device
        self.tensor = SpanAxis(mesh.tensor, None)
        self.world = SpanAxis(mesh.world, None)
        memory = None
        if exchange_path and cpu.serves(mesh.device, torch.float32):
            memory = np.memmap(exchange_path, np.uint8).reshape(2, mesh.world.size, _mailbox_bytes())
        if self.on_all_ranks(memory is not None):
            assert memory is not None
            self.tensor = SpanAxis(mesh.tensor, memory[0, mesh.rank - mesh.tensor.rank :])
            self.world = SpanAxis(mesh.world, memory[1])

    def on_all_ranks(self, is_true: bool) -> bool:
        """Return whether something holds on every rank."""
        return not self.world.sum(torch.tensor([float(not is_true)], device=self._device)).item()

    def count_anew(self) -> None:
        self.tensor.collectives = 0
        self.world.collectives = 0
