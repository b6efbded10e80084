"""Reads models' published chat templates, from the copies that the package trl ships."""

import importlib.metadata

import pytest


def template(name):
    """Return the template with this file name, such as "qwen3". Without trl, skip the test."""
    try:
        trl = importlib.metadata.distribution("trl")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the chat templates in trl: pip install --no-deps trl==1.20.0")
    return trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")
