"""Prints some different free ports of the loopback address: python free_ports.py COUNT"""

import socket
import sys

listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]))]
print(*(listener.getsockname()[1] for listener in listeners))
