"""A real S3 server on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_for(endpoint):
    """What a user sets for an S3 server. With keys given, botocore asks no metadata server for any."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret-9f27c1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def s3_server(host="127.0.0.1", log=subprocess.DEVNULL, *, checks_keys=False):
    """Gives its endpoint. `log` gets a line for each request. One that checks keys knows none."""
    port, environment = free_port(), os.environ | ({"INITIAL_NO_AUTH_ACTION_COUNT": "0"} if checks_keys else {})
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)], stdout=log, stderr=log, env=environment
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
                break
            assert server.poll() is None and time.monotonic() < deadline, "The S3 server did not start."
            time.sleep(0.1)
        yield f"http://{host}:{port}"
    finally:
        server.kill()
        server.wait()


def client(endpoint):
    """For the test's own look at the store."""
    import s3fs

    keys = environment_for(endpoint)
    return s3fs.S3FileSystem(
        endpoint_url=endpoint,
        key=keys["AWS_ACCESS_KEY_ID"],
        secret=keys["AWS_SECRET_ACCESS_KEY"],
        use_listings_cache=False,
    )
