"""One rank of test_collectives.py. Eager runs on the CPU over Gloo, and tgc over MPI or NCCL."""

import os
import sys

import tgc
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

# A graph that outlives the model must not keep the process from ending.
KEPT_TO_THE_END = []


def function(x):
    group = dist.group.WORLD
    reduced = [functional.all_reduce(x.t().contiguous(), how, group) for how in ("sum", "max", "product")]
    gathered = [functional.all_gather_tensor(x, axis, group) for axis in (0, 1)]
    scattered = functional.reduce_scatter_tensor(x, "sum", 1, group)
    exchanged = functional.all_to_all_single(x, None, None, group)
    together = functional.all_reduce_coalesced([x, x[0]], "min", group)
    together += functional.all_gather_into_tensor_coalesced([x, x[0]], group)
    together += functional.reduce_scatter_tensor_coalesced([x, x[0]], "sum", [0, 0], group)
    shared = functional.broadcast(x, 1, group)
    return [each + 1 for each in (*reduced, *gathered, scattered, exchanged, *together, shared)]


def in_place(x):
    x = x * 2
    dist.all_reduce(x)
    return x


def main(meeting_file, device):
    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=2)
    on_host = torch.arange(24.0).view(4, 6) * (1 - 3 * rank)
    x = on_host.to(device)
    compiled, expected, kept = tgc.compile(function, (x,)), function(on_host), []
    # Rank 1 meets new addresses in calls where rank 0 does not.
    for call in range(8):
        kept.append(x.clone() if rank == 1 and call in (1, 5) else x)
        torch.testing.assert_close(compiled(kept[-1]), expected, check_device=False)
    if device == "cuda":
        KEPT_TO_THE_END.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph):
            results = compiled(x)
        graph.replay()
        torch.testing.assert_close(results, expected, check_device=False)
    torch.testing.assert_close(torch.compile(in_place, backend="tgc", fullgraph=True)(x).cpu(), in_place(on_host))
    part = dist.new_group([0])
    if rank == 0:
        try:
            tgc.compile(lambda x: functional.all_reduce(x, "sum", part) + 1, (x,))
        except tgc.UnsupportedError as error:
            print(error)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
