"""The link that carries messages, and the sockets and TLS beneath it."""
