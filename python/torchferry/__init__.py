"""Moves nested batches of tensors between the host and accelerators."""

from torchferry import _version_check  # noqa: F401
