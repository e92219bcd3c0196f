"""A CA as people make one. Python 3.13 and later refuse it by default."""

import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gflow.sockets import client_tls_context


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_ca_from_plain_openssl_is_trusted_and_the_name_is_still_checked(tmp_path):
    (tmp_path / "names").write_text("subjectAltName=DNS:localhost")
    for command in (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -keyout ca.key -out ca.pem",
        "req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -CAcreateserial -extfile names -out server.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")

    def connect(name):
        ours, theirs = socket.socketpair()
        with ThreadPoolExecutor() as pool:
            pool.submit(server.wrap_socket, theirs, server_side=True)
            with client_tls_context(str(tmp_path / "ca.pem")).wrap_socket(ours, server_hostname=name) as connection:
                return connection.getpeercert()["subjectAltName"]

    assert connect("localhost") == (("DNS", "localhost"),)
    with pytest.raises(ssl.SSLCertVerificationError):
        connect("another")
