"""Loaded by every Python process of the runner tests: it stops connections that leave loopback."""

import os
import sys

_LOOPBACK = ("127.0.0.1", "localhost", "::1", None)
# Set only inside the tests' own network namespaces, from which no route leads out.
_OWN_HOSTS = os.environ.get("OWN_HOSTS", "").split()


def _refuse_other_hosts(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in _LOOPBACK and host not in _OWN_HOSTS:
        with open(os.environ["BLOCKED_HOSTS_LOG"], "a") as log:
            print(host, file=log)
        raise PermissionError(f"the tests allow no connection to {host}")


sys.addaudithook(_refuse_other_hosts)
