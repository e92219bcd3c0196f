"""The public Python API, which `gflow/__init__.py` exports. It sits on the wire client, as the commands do."""
