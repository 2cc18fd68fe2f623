"""Serves gRPC on a port, calls that server through the gateway, and prints what happens."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

cancelled = threading.Event()


def quiet(_request, _context):
    time.sleep(1.5)
    yield b"late"


def endless(_request, context):
    context.add_callback(cancelled.set)
    yield b"first"
    cancelled.wait(60)


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


server = grpc.server(ThreadPoolExecutor(4))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", {
    "Quiet": grpc.unary_stream_rpc_method_handler(quiet),
    "Endless": grpc.unary_stream_rpc_method_handler(endless),
    "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _context: requests),
    "Few": grpc.unary_unary_rpc_method_handler(lambda request, _context: request),
})])
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
channel = grpc.insecure_channel(sys.argv[2])

print("quiet stream:", list(channel.unary_stream("/test/Quiet")(b"", timeout=60)))
print("both ways:", list(channel.stream_stream("/test/Echo")(iter([b"a", b"b"]), timeout=60)))
print("deadline:", code_of(lambda: list(channel.unary_stream("/test/Quiet")(b"", timeout=0.2))))
stream = channel.unary_stream("/test/Endless")(b"", timeout=60)
next(stream)
stream.cancel()
if cancelled.wait(30):
    print("the server saw the cancellation")
few = channel.unary_unary("/test/Few")
few(b"", timeout=60)
print("limited:", code_of(lambda: few(b"", timeout=60)))
server.stop(0)
