"""Ctrl-C at a chosen line, for the tests of what an interruption leaves behind."""

import sys
from contextlib import suppress

import torch


def is_interrupted(action, trace):
    """Run `action` under the trace function `trace`, and say whether that ended it with a `KeyboardInterrupt`."""
    previous = sys.gettrace()
    with suppress(KeyboardInterrupt), torch.enable_grad():
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(previous)
        return False
    return True
