"""Channels of arrays that are on a GPU."""

from support.staging import MANY, both_libraries, gpu_ranks, numbers, simulate

import tensorwire as tw


@both_libraries
@gpu_ranks(2, torch=True)
def test_a_channels_array_may_change_once_it_is_sent(comm, library):
    gpu, batches = simulate(library), [numbers(MANY, seed) for seed in range(4)]
    gpu.use(gpu.stream())
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            x = gpu.empty((MANY,), "float32")
            for batch in batches:
                gpu.write(x, batch)
                channel.send({"x": x})
        else:
            for got, batch in zip(channel, batches, strict=True):
                assert gpu.holds(got["x"], batch)


@both_libraries
@gpu_ranks(2, torch=True)
def test_arrays_that_are_given_away_come_through_a_merge(comm, library):
    gpu, batches = simulate(library), [numbers(MANY, seed) for seed in range(4)]
    gpu.use(gpu.stream())
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            for batch in batches:
                x = gpu.empty((MANY,), "float32")
                gpu.write(x, batch)
                channel.send({"x": x}, copy=False)
        else:
            for (_, got), batch in zip(tw.merge([channel]), batches, strict=True):
                assert gpu.holds(got["x"], batch)
