"""Translates verl's settings into ours, so that verl's commands and files run as they are.

tables.py says what becomes of each key, and names.py looks keys up there. translator.py handles
each assignment while the files are merged, and merged.py handles what needs their final values.
"""

from picoverl.extensions.verl.names import (
    advice,
    class_of,
    is_file_of_defaults,
    our_name,
    unknown_choice,
)
from picoverl.extensions.verl.translator import Translator

__all__ = ["Translator", "advice", "class_of", "is_file_of_defaults", "our_name", "unknown_choice"]
