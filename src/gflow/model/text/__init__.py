"""Sizes, times, id lists, parameters and commands, as people type them and as they are shown."""
