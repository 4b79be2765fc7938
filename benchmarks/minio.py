"""A real MinIO on loopback, and a relay before it that sees each request and can delay or spoil it."""

import os
import re
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import unquote

KEY, SECRET = "zero2hf-test-key", "zero2hf-test-secret"
_START_SECONDS = 180
_CHUNK = 2**20
_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1\.1\r\n")


def environment(port):
    """Settings with which S3's clients ask only this port of this machine."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def client(port):
    """s3fs itself, which the code under test has no part in."""
    import s3fs

    return s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=f"http://127.0.0.1:{port}",
        client_kwargs={"region_name": "us-east-1"},
        config_kwargs={"proxies": {}},
        use_listings_cache=False,
        skip_instance_cache=True,
    )


@contextmanager
def serving(folder):
    """Gives the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    folder.mkdir(exist_ok=True)
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
                break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)
        yield port
    finally:
        server.kill()
        server.wait()


class Relay:
    """`on_request("PUT /bucket/key?query")` is called before a request is passed on. It may return:

    - `DROP`, to close the connection instead;
    - `LOSE_ANSWER`, to close it once the store has answered;
    - `CUT`, to close it within the answer's body;
    - `FLIP`, to change a bit of the request's body;
    - bytes, as the whole answer.
    """

    DROP, LOSE_ANSWER, CUT, FLIP = "drop", "lose answer", "cut", "flip"

    def __init__(self, target):
        self.on_request = lambda request: None
        self.requests, self._answered = [], []
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def fetched(self):
        """Bytes of all answers, with their headers."""
        return sum(self._answered)

    def reset(self):
        self.on_request, self.requests, self._answered = lambda request: None, [], []

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near, socket.create_connection(("127.0.0.1", self._target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            verdict = [None]
            answers = threading.Thread(target=self._pass_answers, args=(far, near, verdict), daemon=True)
            answers.start()
            with suppress(OSError):
                self._pass_requests(near, far, verdict)
            _hang_up(near, far)
            answers.join()

    def _pass_requests(self, near, far, verdict):
        buffer = bytearray(_CHUNK)
        while count := near.recv_into(buffer):
            if line := _REQUEST_LINE.match(buffer, 0, count):
                self.requests.append(request := f"{line[1].decode()} {unquote(line[2].decode())}")
                verdict[0] = self.on_request(request)
                if isinstance(verdict[0], bytes):
                    near.sendall(verdict[0])
                if verdict[0] == self.DROP or isinstance(verdict[0], bytes):
                    return
            if verdict[0] == self.FLIP and not buffer.endswith(b"\r\n\r\n", 0, count):
                buffer[count - 1] ^= 1
                verdict[0] = None
            far.sendall(memoryview(buffer)[:count])

    def _pass_answers(self, far, near, verdict):
        buffer = bytearray(_CHUNK)
        with suppress(OSError):
            while count := far.recv_into(buffer):
                if verdict[0] in (self.LOSE_ANSWER, self.CUT) and not buffer.startswith(b"HTTP/1.1 100"):
                    near.sendall(buffer[: count - 1 if verdict[0] == self.CUT else 0])
                    break
                self._answered.append(count)
                near.sendall(memoryview(buffer)[:count])
        _hang_up(near, far)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
