"""jaxlib's client or service in a process of its own, since the client aborts on an error.

Each line of input is a number and an expression, which is evaluated in a new thread.
"""

import os
import sys
import threading

from jaxlib import _jax


def connect(address, process_id, **options):
    global client
    client = _jax.get_distributed_runtime_client(
        address, process_id, use_compression=True, **options
    )
    client.connect()


def serve(address, processes, recoverable):
    global service
    service = _jax.get_distributed_runtime_service(address, processes, recoverable=recoverable)


def evaluate(number, expression):
    try:
        outcome = eval(expression)
    except Exception as error:
        outcome = str(error)
    os.write(1, f"answer {number}: {outcome!r}\n".encode())


for line in sys.stdin:
    threading.Thread(target=evaluate, args=line.split(" ", 1), daemon=True).start()
os._exit(0)
