"""The page of a server whose login is turned on, with a realm of the test's own on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.label.hosting import TinyServer

# MONAI Label 0.8.5 names no algorithm when it decodes a token, which PyJWT refuses.
ACCEPT_RS256 = "import functools, jwt; jwt.decode = functools.partial(jwt.decode, algorithms=['RS256'])"


@pytest.mark.extended
def test_the_page_needs_the_login_and_the_role_of_the_training_status(tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    public = "".join(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode().split("\n")[1:-2]
    )

    class Realm(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"public_key": public}).encode())

    def answers(*roles):
        token = jwt.encode({"preferred_username": "reader", "realm_access": {"roles": roles}}, key, "RS256")
        server._http.headers["Authorization"] = f"Bearer {token}" if roles else None
        return [server.call("GET", route) for route in ("/train/", "/train/two/progress")]

    (tmp_path / "sitecustomize.py").write_text(ACCEPT_RS256)
    with HTTPServer(("127.0.0.1", 0), Realm) as realm:
        threading.Thread(target=realm.serve_forever, daemon=True).start()
        env = {**os.environ, "MONAI_LABEL_AUTH_ENABLE": "true", "no_proxy": "127.0.0.1"}
        env["MONAI_LABEL_AUTH_REALM_URI"] = f"http://127.0.0.1:{realm.server_port}"
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), env.get("PYTHONPATH")]))
        with TinyServer(tmp_path, env=env) as server:
            assert [each.status_code for each in answers()] == [401, 401]
            assert [each.status_code for each in answers("another-role")] == [403, 403]
            assert "not been trained" in answers("monailabel-user")[1].text
        realm.shutdown()
