"""The functions with which DistributedDataParallel moves its inputs."""

import torch

MOVERS = "torch.distributed.utils"
RECURSIVE_TO, TO_KWARGS = "_recursive_to", "_to_kwargs"
COMPARED_RELEASES = ("2.10", "2.11", "2.12", "2.13", "2.14")  # with the drop-ins

# Before 2.14, they rebuild a container even if nothing in it moves.
KEEP_UNCHANGED_CONTAINERS = torch.__version__ >= "2.14.0.dev"
