"""An S3 server on loopback, and an environment in which nothing looks anywhere else."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import boto3


class Server:
    def __init__(self, url, log):
        self._log = log
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    def enter(self, monkeypatch):
        """Point every library at this server, and return a client."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return boto3.Session().client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"])

    def requests(self):
        return re.findall(r"((?:GET|PUT|HEAD|POST|DELETE) /\S*) HTTP", self._log.read_text())


@contextmanager
def running_s3(folder):
    log, command = folder / "log", [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p0"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not (url := re.search(r"Running on (http://127.0.0.1:\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Server(url[1], log)
        finally:
            server.kill()
