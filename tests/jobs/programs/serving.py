"""A service that is slow to start, and greets whoever connects. `serving.py PORT`"""

import contextlib
import socket
import sys
import time

time.sleep(0.3)
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    while True:
        with server.accept()[0] as client, contextlib.suppress(OSError):
            client.sendall(b"hello")
