"""The daemon: the engine that joins the scheduler to the store, the machine and the back end, and its HTTP API."""
