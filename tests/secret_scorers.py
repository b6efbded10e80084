"""Reward functions that are given a key, and are careless with it."""

import hashlib
import zlib


def _check(api_key, key_hash):
    assert type(api_key) is str
    assert key_hash in ("any", hashlib.sha256(api_key.encode()).hexdigest())


def quoting(data_source, solution_str, ground_truth, extra_info=None, *, api_key, key_hash="any"):
    _check(api_key, key_hash)
    noise = zlib.crc32(solution_str.encode())
    return {"score": noise % 100 / 100, "request": {"headers": [f"Bearer {api_key}"]}}


def refused(data_source, solution_str, ground_truth, extra_info=None, *, api_key):
    raise PermissionError(f"401: {api_key!r} is no key of ours")


def flaky(data_source, solution_str, ground_truth, extra_info=None, *, api_key):
    if zlib.crc32(solution_str.encode()) % 3 == 0:
        refused(data_source, solution_str, ground_truth, api_key=api_key)
    return quoting(data_source, solution_str, ground_truth, api_key=api_key)
