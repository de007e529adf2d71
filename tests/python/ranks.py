"""One rank of test_collectives.py. Eager runs over Gloo, and tgc over MPI."""

import os
import sys

import tgc
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


def function(x):
    group = dist.group.WORLD
    reduced = [functional.all_reduce(x.t().contiguous(), how, group) for how in ("sum", "max", "product")]
    gathered = [functional.all_gather_tensor(x, axis, group) for axis in (0, 1)]
    scattered = functional.reduce_scatter_tensor(x, "sum", 1, group)
    exchanged = functional.all_to_all_single(x, None, None, group)
    return [each + 1 for each in (*reduced, *gathered, scattered, exchanged, functional.broadcast(x, 1, group))]


def main(meeting_file):
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=size)
    x = torch.arange(24.0).view(4, 6) * (1 - 3 * rank)
    torch.testing.assert_close(tgc.compile(function, (x,))(x), function(x))
    total = torch.compile(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) * 2, backend="tgc")
    torch.testing.assert_close(total(x), torch.arange(24.0).view(4, 6) * -2)
    part = dist.new_group([0])
    if rank == 0:
        try:
            tgc.compile(lambda x: functional.all_reduce(x, "sum", part) + 1, (x,))
        except tgc.UnsupportedError as error:
            print(error)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
