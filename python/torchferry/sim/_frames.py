"""The Python frames behind a finding, and which of them are the user's."""

import contextlib
import functools
import itertools
import linecache
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from torchferry import _sim

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen")
_PLUMBING = (str(Path(torch.__file__).with_name("_tensor")), contextlib.__file__, *_LIBRARY_FOLDERS[1:])


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Stack = tuple[Frame, ...]


@functools.cache
def stack_of(site: int) -> Stack:
    """From the outermost frame in."""
    return tuple(Frame(*frame) for frame in _sim.frames_of(site))


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARY_FOLDERS) and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is not an installed library's, or else the innermost of all."""
    return next((frame for frame in reversed(stack) if is_users(frame.file)), stack[-1] if stack else None)


def library_frame(stack: Stack) -> Frame | None:
    """The innermost frame beneath the user's that says more than that a method of a tensor was called."""
    beneath = itertools.takewhile(lambda frame: not is_users(frame.file), reversed(stack))
    found = next((frame for frame in beneath if not frame.file.startswith(_PLUMBING)), None)
    return None if found == user_frame(stack) else found


def describe(stack: Stack) -> list[str]:
    """The user's last few frames, and the library's frame if the call ended in one."""
    if not stack:
        return ["on a thread with no Python frames"]
    shown = [frame for frame in stack[:-1] if is_users(frame.file)][-3:]
    return [
        text
        for frame in (*shown, stack[-1])
        for text in (str(frame), "  " + linecache.getline(frame.file, frame.line).strip())
        if text.strip()
    ]
