import socket

from warmroute_core.ports import reserve_ports


def test_reserved_port_is_given_to_no_one_else_and_can_be_listened_on():
    ports = {*reserve_ports(25), *reserve_ports(25)}
    assert len(ports) == 50
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    address = ("127.0.0.1", min(ports))
    with socket.create_server(address) as server, socket.create_connection(address) as client:
        accepted, peer = server.accept()
        with accepted:
            assert peer == client.getsockname()
