import contextlib


def turned_off(x):
    return contextlib.nullcontext()
