"""The main module of a worker, as `multiprocessing` sees it.

A process that a user's code spawns runs this first, and so imports modules as the worker does.
"""

from picoverl.runner import user_imports

user_imports.add_folders()
