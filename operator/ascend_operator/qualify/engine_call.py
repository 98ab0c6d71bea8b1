"""`python -m ascend_operator.qualify.engine_call URL [JSON]` prints an engine's answer.

It runs in a pod of the engine's own service, which has the key and which the service's
NetworkPolicy lets in. So the gate opens no port, and reads no Secret.
"""

import sys
import urllib.error
import urllib.request

from ascend_runtime.guard.key import HEADER, EngineKey
from ascend_runtime.launch.health import fetch

TIMEOUT_SECONDS = 900


def main(url: str, body: str | None = None) -> None:
    """Post the body, or get without one. A failure becomes the pod's last words."""
    key = EngineKey.of_pod()
    assert key is not None
    headers = {HEADER: key.header_value().decode(), "Content-Type": "application/json"}
    request = urllib.request.Request(url, body.encode() if body else None, headers)
    try:
        sys.stdout.buffer.write(fetch(request, TIMEOUT_SECONDS))
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read(300)!r}")
    except OSError as error:
        sys.exit(f"{url} did not answer: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
