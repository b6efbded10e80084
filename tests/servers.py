"""HTTP services on loopback, for judges, sandboxes and engines to call."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
from unittest import mock


@contextlib.contextmanager
def serving(answer):
    """`answer(path, body)` gives a status, and a value to send as JSON or else bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.path, json.loads(body) if body else None)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server, mock.patch.dict(os.environ, no_proxy="*"):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def sandbox_fusion(path, body):
    """Answers as the service's /run_code does. The programs are the tests' own."""
    assert path == "/run_code" and body["language"] == "python"
    if "forever" in body["code"]:
        run = {"status": "TimeLimitExceeded", "return_code": None, "stdout": "", "stderr": ""}
    else:
        command = [sys.executable, "-IS", "-c", body["code"]]
        done = subprocess.run(command, input=body["stdin"] or "", capture_output=True, text=True)
        run = {"status": "Finished", "return_code": done.returncode}
        run |= {"stdout": done.stdout, "stderr": done.stderr}
    status = "Success" if run["return_code"] == 0 else "Failed"
    return 200, {"status": status, "message": "", "compile_result": None, "run_result": run}
