"""Has the server run a program with this process's streams, folder and environment.

Usage: client.py SOCKET ARGUMENTS. It passes on SIGINT and SIGTERM, and ends as the program does,
with its status or by its signal.
"""

import marshal
import os
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
    server.sendall(marshal.dumps((sys.argv[2:], dict(os.environ))))
    server.recv(1)
    for passed_on in signal.SIGINT, signal.SIGTERM:
        signal.signal(passed_on, lambda number, _: server.sendall(bytes([number])))
    status = int(server.recv(16))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
