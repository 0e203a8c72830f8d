"""What users pickled with an earlier release still loads."""

import pickle

import torch
from helpers import DEVICE

import torchferry as ferry


def test_a_module_with_place_inputs():
    model = torch.nn.Identity()
    ferry.place_inputs(model, DEVICE)
    stored = pickle.dumps(model, protocol=2).replace(ferry.place_inputs.__module__.encode(), b"torchferry._inputs")
    assert b"torchferry._inputs\n_PlaceInputs" in stored
    assert pickle.loads(stored)(torch.ones(1)).device == DEVICE


def test_a_collate_function():
    stored = b"\x80\x02ctorchferry._collate\n_Collate\nq\x00c__builtin__\nsum\nq\x01\x85q\x02Rq\x03."
    assert pickle.loads(stored)([1, 2]) == 3
