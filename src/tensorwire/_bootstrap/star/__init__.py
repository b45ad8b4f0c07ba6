"""How a server and a client meet. The result is an engine at each end, and a link between them.

A client calls the server's TCP port, and is told the name of its Unix socket. If it can reach that,
it shares the host, and asks there to be admitted. Otherwise it asks on the first connection.

    server -> client   version, unix, tcp_only       on TCP, once the client has proved a secret
    client -> server   version, is_local, probe      or `wants_secret`, on the Unix socket
    server -> client   rank, job, max_message_bytes, probe; or `refused`
    server -> client   one byte, with the link's memory and doorbells, on the Unix socket

The empty secret only earns the directions. It admits this user's processes, on the Unix socket.
"""
