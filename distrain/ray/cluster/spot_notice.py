"""Waits until EC2 gives this spot instance its two minutes' notice, and then exits with status 0.

    python -m distrain.ray.cluster.spot_notice URL && ray drain-node ...

URL is the instance's metadata service. Only cluster/aws.yaml runs this: distrain itself never asks that service.
"""

import argparse
import http.client
import time
import urllib.request

POLL_SECONDS = 5.0  # as AWS advises
TIMEOUT_SECONDS = 2.0

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _ask(url: str, method: str, headers: dict[str, str]) -> str:
    with _direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=TIMEOUT_SECONDS) as answer:
        return str(answer.read().decode())


def wait_for_notice(service: str) -> str:
    """The notice's text. Until there is one the service answers 404, and no other failure is taken for one either."""
    while True:
        try:
            token = _ask(f"{service}/latest/api/token", "PUT", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
            return _ask(f"{service}/latest/meta-data/spot/instance-action", "GET", {"X-aws-ec2-metadata-token": token})
        except (OSError, http.client.HTTPException):
            time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", metavar="URL")
    print(wait_for_notice(parser.parse_args().url.rstrip("/")))
