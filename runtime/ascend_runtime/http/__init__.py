"""An HTTP/1.1 server and client that relay streams cheaply. They know nothing of engines."""
