"""Pebble, a certificate authority for tests, on loopback."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import ssl

from lib.rig import Rig, free_port, is_listening, wait_until

# The name that the scripts order certificates for.
HOST = "site.test"


class Authority:
    """Its certificates last `seconds`. It looks for the proof of each order on two ports of loopback.

    Given `external_accounts`, which are keys by their ids, it serves only those who have one.
    """

    def __init__(
        self, scratch: Rig, seconds: int, http_port: int, tls_port: int, external_accounts: dict[str, str] | None = None
    ) -> None:
        port, management, resolver, control = (free_port() for _ in range(4))
        self.own_certificate, key = scratch.certificate()
        self.directory = f"https://localhost:{port}/dir"
        config = scratch.write("pebble.json", json.dumps({"pebble": {
            "listenAddress": f"127.0.0.1:{port}", "managementListenAddress": f"127.0.0.1:{management}",
            "certificate": self.own_certificate, "privateKey": key, "httpPort": http_port, "tlsPort": tls_port,
            "certificateValidityPeriod": seconds,
            "externalAccountBindingRequired": bool(external_accounts), "externalAccountMACKeys": external_accounts,
        }}))
        # It gives 127.0.0.1 for every name.
        names = ["pebble-challtestsrv", f"-dns01=127.0.0.1:{resolver}", f"-management=127.0.0.1:{control}"]
        scratch.start([*names, "-defaultIPv6=", "-http01=", "-https01=", "-tlsalpn01="], control, None)
        pebble = ["env", "PEBBLE_VA_NOSLEEP=1", "PEBBLE_AUTHZREUSE=0", "pebble", f"-config={config}"]
        self.server = scratch.start([*pebble, f"-dnsserver=127.0.0.1:{resolver}"], port, None)

        wait_until("pebble offers its root", lambda: is_listening(management))
        own = ssl.create_default_context(cafile=self.own_certificate)
        with contextlib.closing(http.client.HTTPSConnection("localhost", management, context=own)) as connection:
            connection.request("GET", "/roots/0")
            self.trusted = ssl.create_default_context(cadata=connection.getresponse().read().decode())

    def orders(self) -> int:
        return self.server.log.read_text().count("Added order")

    def connect(self, port: int) -> ssl.SSLSocket:
        """Fails unless the port shows a certificate of this authority's for `HOST` that has not run out."""
        return self.trusted.wrap_socket(socket.create_connection(("127.0.0.1", port), 20), server_hostname=HOST)

    def shown_on(self, port: int) -> bytes | None:
        """The certificate, if `connect` accepts it."""
        try:
            with self.connect(port) as connection:
                return connection.getpeercert(binary_form=True)
        except OSError:
            return None
