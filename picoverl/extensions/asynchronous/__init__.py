"""Asynchronous training: a step takes the first groups to finish, and the others carry on.

Read colocated.py, then backlog.py. separate.py moves generation to other ranks: generators.py is
what those run, and bridge.py connects the two sides. See docs/async.md.
"""
