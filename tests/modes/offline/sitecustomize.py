"""On PYTHONPATH, this leaves every Python process with no network but loopback, and notes where each tried to go."""

import os
import sys
from pathlib import Path


def _guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with Path(os.environ["NETWORK_LOG"]).open("a") as log:
        print(host, file=log)
    if host != "127.0.0.1":
        raise OSError("There is no network")


sys.addaudithook(_guard)
