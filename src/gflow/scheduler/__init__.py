"""Every rule of the queue. Events and the time go in; changes to store and effects to perform come out.

Nothing here does I/O or reads a clock. `core.Scheduler` is the way in.
"""
