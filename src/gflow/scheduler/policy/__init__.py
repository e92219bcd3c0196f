"""Which waiting jobs start, and where. It only proposes: `handlers/dispatch.py` applies its plan."""
