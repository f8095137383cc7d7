"""Running on another machine: a server, its worker processes, and the client."""

PROTOCOL = 2
DEFAULT_PORT = 8470
TOKEN_VARIABLE = "WORKBENCH_TOKEN"
# The server sends this during a call, so that a read timeout means that the server is down.
HEARTBEAT = b" "
HEARTBEAT_SECONDS = 1.0
