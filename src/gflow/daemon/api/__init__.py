"""The HTTP API, in gflow's wire form. A handler decodes, asks the engine, and encodes."""
