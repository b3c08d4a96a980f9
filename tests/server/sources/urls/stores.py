"""A real S3 server and a web server, both on loopback."""

import contextlib
import functools
import http.client
import http.server
import json
import os
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support import eventually, free_address

KEY, SECRET = "AKIAMADEUPKEY", "made-up-secret-8c1f"


def s3_environment(endpoint):
    """Nothing of this machine's own AWS settings is used."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class SeaweedFs:
    """An S3 server that has an empty bucket, "data"."""

    def __init__(self, folder):
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._ports = {
            f"-{part}.port{kind}": free_address().partition(":")[2]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        command = ["weed", "-logtostderr", "server", "-s3", "-ip=127.0.0.1", f"-dir={folder}", "-s3.config=s3.json"]
        command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s"]
        command += ["-volume.max=100", "-master.volumeSizeLimitMB=1000", "-volume.minFreeSpace=0"]
        command += ["-s3.port.iceberg=0", f"-filer.saveToFilerLimit={4 << 20}"]
        command += [f"{flag}={port}" for flag, port in self._ports.items()]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, env={"PATH": os.getenv("PATH")}
            )
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"

    def __enter__(self):
        import botocore.session
        from botocore.config import Config

        def has_bucket():
            with contextlib.suppress(Exception):
                return self.client.list_buckets()["Buckets"] or self.client.create_bucket(Bucket="data")
            return None

        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.client = botocore.session.get_session().create_client(
                "s3",
                "us-east-1",
                endpoint_url=self.endpoint,
                aws_access_key_id=KEY,
                aws_secret_access_key=SECRET,
                config=Config(retries={"max_attempts": 0}, signature_version="s3v4"),
            )
            eventually(has_bucket, 120)
            undo.pop_all()
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):  # no flag moves these
                path.unlink()

    def put_small(self, key, content):
        """Up to 4 MB. A new server holds up writes by S3 for 15 seconds, but not those that its filer keeps itself."""
        if not content:
            self.client.put_object(Bucket="data", Key=key)
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(self._ports["-filer.port"]))) as filer:
            filer.request("PUT", f"/buckets/data/{quote(key)}", content)
            assert filer.getresponse().status == 201


class WebServer(http.server.ThreadingHTTPServer):
    """Serves a folder with index pages, and with no range requests. `before_get` may answer in its place."""

    request_queue_size = 64

    def __init__(self, folder):
        self.folder = folder
        self.fetched = []
        self.etag = None  # of every file
        self.before_get = lambda handler: False
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.endswith("/"):
            self.server.fetched.append(self.path)
        if not self.server.before_get(self):
            super().do_GET()

    def end_headers(self):
        if self.server.etag:
            self.send_header("ETag", self.server.etag)
        super().end_headers()

    def log_message(self, *arguments):
        pass


def answer(handler, content, status=200, **headers):
    handler.send_response(status)
    for name, value in {"Content_Length": len(content), **headers}.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(content)
    return True


def flat_s3(objects):
    """A `before_get` that lists and serves the bucket "data". Unlike SeaweedFS, and like AWS, it takes any key."""

    def get(handler):
        url = urlsplit(handler.path)
        if not url.query:
            return answer(handler, objects[unquote(url.path).removeprefix("/data/")])
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        keys = {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in objects if key.startswith(prefix)}
        entries = [
            f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
            if key.endswith("/") and key != prefix
            else f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size><ETag>1</ETag></Contents>"
            for key in sorted(keys)
        ]
        return answer(handler, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    return get


class CuttingRelay:
    """Passes connections on to a port, and cuts the first that has brought back so many bytes."""

    def __init__(self, port, after_bytes):
        self.cuts = 0
        self._port, self._after_bytes = port, after_bytes
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for source, target in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=(source, target), daemon=True).start()

    def _pass_on(self, source, target):
        passed = 0
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (passed := passed + len(data)) > self._after_bytes and not self.cuts:
                    self.cuts += 1
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
