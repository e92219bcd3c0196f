"""Telling people and programs what happened.

In each step of the engine, `news` says what happened, `routing` makes a letter for each party that asked, and the
letters are stored in the step's own commit. Afterwards a `courier` for each endpoint delivers them. So nothing is told
that is not stored, nothing stored goes untold, and no endpoint can hold the scheduler up.
"""
