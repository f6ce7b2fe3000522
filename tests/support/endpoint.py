"""An OpenAI-compatible embeddings endpoint on loopback, which holds to the documented limits."""

import json
import threading
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789"


def vector_of(text, model="small"):
    return [float(byte + 1) for byte in sha256(f"{model}:{text}".encode()).digest()[:4]]


def refusal(status, message="no", code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


class Endpoint(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self):
        self.requests = []
        self.script = []  # answers to give first; None stands for the proper one
        self.on_request = lambda: None

    @property
    def texts(self):
        return sorted(text for each in self.requests for text in each["input"])

    def answer(self, path, headers, request):
        self.requests.append(request)
        self.on_request()
        texts = request["input"]
        if self.script and (scripted := self.script.pop(0)):
            return scripted
        if path != "/v1/embeddings":
            return refusal(404)
        if headers["Authorization"] != f"Bearer {KEY}":
            return refusal(401, f"Incorrect API key: {headers['Authorization']}")
        if "" in texts or len(texts) > 2048 or len("".join(texts).encode()) > 300_000:
            return refusal(400)
        data = [
            {"index": index, "embedding": vector_of(text, request["model"])}
            for index, text in enumerate(texts)
        ]
        del data[0]["index"]  # as Gemini does
        return 200, {"data": data[::-1]}, {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body, headers = self.server.answer(self.path, self.headers, request)
        with suppress(ConnectionError):  # the statement was cancelled
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
