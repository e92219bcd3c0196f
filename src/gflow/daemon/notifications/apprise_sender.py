"""Sends one message with Apprise, in a process of its own.

Apprise blocks, loads a hundred plug-ins and logs URLs. Out here it cannot slow the daemon, grow it or write to its log,
and it can be ended at a deadline.
"""

import json
import os
import sys
from contextlib import redirect_stdout


def _send(order: dict[str, str]) -> tuple[bool, str, bool]:
    """Whether it was sent, in what words, and whether trying again is in vain."""
    try:
        import apprise
    except ImportError:
        return False, "Apprise is not installed; run pip install apprise", True
    service = apprise.Apprise.instantiate(order["url"], asset=apprise.AppriseAsset(app_id="gflow"))
    if service is None:
        return False, "Apprise does not understand the url", True
    sent = apprise.Apprise(service).notify(
        order["body"], order["title"], apprise.NotifyType(order["tone"]), body_format=apprise.NotifyFormat.TEXT
    )
    return bool(sent), f"{'sent to' if sent else 'not accepted by'} {service.service_name}", False


if __name__ == "__main__":
    os.nice(5)
    with redirect_stdout(sys.stderr):
        result = _send(json.load(sys.stdin))
    print(json.dumps(dict(zip(("sent", "text", "is_final"), result, strict=True))))
