"""The functions with which DistributedDataParallel moves its inputs."""

import torch

MOVERS = "torch.distributed.utils"
RECURSIVE_TO, TO_KWARGS = "_recursive_to", "_to_kwargs"
COMPARED_RELEASES = tuple(f"2.{minor}" for minor in range(10, 17))  # with the drop-ins

# Before 2.14, they rebuild a container even if nothing in it moves.
KEEP_UNCHANGED_CONTAINERS = torch.__version__ >= "2.14.0.dev"
