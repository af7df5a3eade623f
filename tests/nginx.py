"""An nginx of the tests' own, on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.serve.servers import eventually

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {
        listen 127.0.0.1:%s;
        %s
    }
}
"""


@contextmanager
def running_nginx(port, directives, tls=False):
    with tempfile.TemporaryDirectory() as folder:
        if tls:
            request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
            subprocess.run(["openssl", *request.split()], cwd=folder, check=True)
            directives += "ssl_certificate cert; ssl_certificate_key key;"
        file = Path(folder, "nginx.conf")
        file.write_text(CONFIGURATION % (f"{port} ssl" if tls else port, directives))
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with subprocess.Popen([program, "-p", folder, "-c", file, "-e", "stderr"]) as process:

            def is_listening():
                assert process.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            try:
                eventually(is_listening)
                yield
            finally:
                process.terminate()
