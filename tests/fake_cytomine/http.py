"""The wire: signatures, bodies, latency and injected faults."""

import base64
import contextlib
import email
import hashlib
import hmac
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from fake_cytomine.api import CURRENT, LEGACY, Refusal, Request


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _caller(self, site):
        scheme, _, proof = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Bearer" and site.generation == CURRENT:
            return next((user for user in site.users.values() if proof == f"token-of-{user['username']}"), None)
        public, _, signature = proof.partition(":")
        user = next((user for user in site.users.values() if user["publicKey"] == public), None)
        fields = [self.command, *(self.headers.get(name, "") for name in ("Content-MD5", "Content-Type", "Date"))]
        message = "\n".join(fields if site.generation == CURRENT else [*fields, self.path])
        if scheme == "CYTOMINE" and user and "Date" in self.headers:
            expected = base64.b64encode(hmac.new(user["privateKey"].encode(), message.encode(), hashlib.sha1).digest())
            return user if expected.decode() == signature else None
        return None

    def _body(self, raw):
        kind = self.headers.get("Content-Type", "")
        if kind.startswith("multipart/"):
            parts = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + raw).get_payload()
            return {
                part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True) for part in parts
            }
        return json.loads(raw) if raw and kind.startswith("application/json") else None

    def _answer(self, site, raw):
        url = urlsplit(self.path)
        if url.path == "/server/ping":
            return 200, {"alive": True, "version": "0.0.0"}, {}
        if (user := self._caller(site)) is None:
            return (
                (302, b"", {"Location": "/login/auth"})
                if site.generation == LEGACY
                else (401, {"errors": "Bad credentials"}, {})
            )
        if target := site.redirect(self.path):
            return 302, b"", {"Location": target}
        query = parse_qs(url.query)
        try:
            if any(len(values) > 1 for values in query.values()):
                raise Refusal(400, "A key is repeated")
            request = Request(user, {key: values[0] for key, values in query.items()}, self._body(raw))
            reply = site.handle(self.command, url.path.removeprefix("/api/"), request)
        except Refusal as refusal:
            is_create = self.command == "POST"
            return (
                refusal.status,
                {"success": False, "errors": refusal.message}
                if is_create
                else {"errors": {"message": refusal.message}},
                {},
            )
        return (*reply, {}) if isinstance(reply, tuple) else (200, reply, {})

    def _serve(self):
        site, length = self.server.site, int(self.headers.get("Content-Length", 0))
        if len(raw := self.rfile.read(length)) < length:
            return
        with site.counting(self.command, self.path, self.headers):
            fault = site.fault(self.command, self.path)
            time.sleep(site.latency + site.delay * (fault == "late"))
            if fault in ("fail", "drop"):
                status, body, headers = 503, b"<html>Service Unavailable</html>", {}
            else:
                status, body, headers = self._answer(site, raw)
            time.sleep(site.delay * (fault == "slow"))
        if fault in ("drop", "lost"):
            self.close_connection = True
            return
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    block_on_close = False


@contextlib.contextmanager
def serve(site, tls=None):
    """Serves on the loopback address, and sets the site's `host`."""
    with _Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.site, site.host = site, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()
