"""Finds where a checkpoint holds each tensor of a model, and reads one when it is asked for."""

from torchferry._offload.checkpoint.match import Checkpoint, match_checkpoint
from torchferry._offload.checkpoint.stored import Stored
from torchferry._offload.checkpoint.trial import named_tensors

__all__ = ["Checkpoint", "Stored", "match_checkpoint", "named_tensors"]
