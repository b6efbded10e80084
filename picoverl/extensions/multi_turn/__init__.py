"""Multi-turn rollouts, in which tools or an environment answer the model.

Start with turn_loop.py, which works on token ids, and then interaction.py, which works on text.
Worker processes import this package, so this file must import nothing.
"""
