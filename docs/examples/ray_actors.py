"""Ray actors that each own two GPUs, fed by Ray Data. It needs `ray[data]` and four GPUs."""

import numpy
import ray

import devicestack as ds


@ray.remote(num_gpus=2)
class Summer:
    """Ray shows an actor only its own GPUs, numbered from 0."""

    def __init__(self):
        ds.set_default_device(0)

    def total(self, shard):
        batches = shard.iter_batches(batch_size=8, batch_format="numpy")
        total = 0
        for shares in ds.DeviceLoader(batches, devices="all"):
            both = ds.gather(shares, 1)  # copies GPU 0's half to GPU 1
            total += int(ds.to_cpu(both["data"]).sum())
        return total


def main():
    shards = ray.data.from_numpy(numpy.arange(100)).repartition(4).streaming_split(2)
    actors = [Summer.remote() for _ in shards]
    totals = ray.get(
        [actor.total.remote(shard) for actor, shard in zip(actors, shards, strict=True)]
    )
    print(f"The total is {sum(totals)}")


if __name__ == "__main__":
    main()
