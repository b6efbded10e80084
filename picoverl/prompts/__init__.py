"""Turns data files into token ids for data.py, and responses back into text.

In order: `tables` finds the files, `formats` reads one, `rows` looks into a row, `tokens` applies
the chat template, and `cache` keeps the result on disk.
"""
