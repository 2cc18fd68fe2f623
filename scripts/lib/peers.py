"""The same three limits and forwarding headers in Weir and in each of its peers.

The limits are global, per address and per API key. Only the key `flood` ever reaches one.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from lib.rig import Rig, Server, free_port

PLENTY = 10_000_000
KEY, FLOOD_KEY = "key-0", "flood"


@dataclass
class Peers:
    rig: Rig
    backend: Server
    core: int | None

    def weir(
        self, binary: str, *, limits: bool = True, redis: Server | None = None, store: str = "local",
        routes: int = 5, keys: int = 10, tls: bool = False, more: str = "", fair: bool = False, top: str = "",
        llm: bool = False, upstream: str = "",
    ) -> Server:
        port = free_port()

        def entry(key: str, extra: str = "") -> str:
            return f"{key}: {{ sha256: '{hashlib.sha256(key.encode()).hexdigest()}'{extra} }}\n"

        listed = "".join(entry(f"key-{index}") for index in range(keys - 1)) + entry(FLOOD_KEY, ", plan: flood")
        paths = "".join(f"  - {{ path: '/api/thing{index}/{{id}}' }}\n" for index in range(routes - 1))
        certificates = ", tls: {{ cert: {}, key: {} }}".format(*self.rig.certificate()) if tls else ""
        config = f"""{top}
listen: {{ address: '127.0.0.1:{port}'{certificates} }}
admin: {{ listen: '127.0.0.1:0' }}
upstreams: {{ app: {{ servers: 'http://127.0.0.1:{self.backend.port}', {upstream} }} }}
api_keys: {{ file: {self.rig.write(f"{port}.keys", listed)} }}
routes:
{paths}{more}  - {{ path: /*, {"llm: true" if llm else ""} }}
"""
        if limits:
            config += f"""
limits:
  everyone: {{ key: global, rate: {PLENTY}/s, store: {store}{", fair: ip" if fair else ""} }}
  per-ip: {{ key: ip, rate: {PLENTY}/s, store: {store} }}
  per-key: {{ key: api_key, rate: {PLENTY}/s, store: {store}, plans: {{ flood: 1/min }} }}
"""
        if llm:
            config += f"  tokens: {{ key: api_key, rate: {PLENTY}/s, unit: tokens }}\n"
        if redis:
            config += f"redis: {{ url: 'redis://127.0.0.1:{redis.port}', timeout: 1s }}\n"
        return self.rig.weir(binary, config, port, self.core)

    def nginx(self, *, tls: bool = False, more: str = "", defers: bool = False, tarpit: bool = False) -> Server:
        """A zone has one rate, so the key `flood` has a fourth, which other keys skip by having no value.

        With `tarpit`, the flood's requests wait in that zone's queue instead of being refused.
        """
        port = free_port()
        certificates = "ssl_certificate {}; ssl_certificate_key {};".format(*self.rig.certificate()) if tls else ""
        zones = {"everyone": "$server_port", "ip": "$binary_remote_addr", "key": "$http_x_api_key"}
        http = "".join(f"limit_req_zone {key} zone={zone}:1m rate={PLENTY}r/s;" for zone, key in zones.items())
        limits = "".join(f"limit_req zone={zone} burst={PLENTY} nodelay;" for zone in zones)
        http += f"""
            map $http_x_api_key $flood {{ {FLOOD_KEY} 1; }}
            map $http_upgrade $upgrading {{ websocket upgrade; }}
            limit_req_zone $flood zone=flood:1m rate=1r/m; limit_req_status 429;
            upstream app {{ server 127.0.0.1:{self.backend.port}; keepalive 256; keepalive_requests 100000000; }}
            server {{
                listen 127.0.0.1:{port} backlog=4096 {"ssl http2" if tls else ""} {"deferred" if defers else ""};
                {certificates}
                ssl_protocols TLSv1.2 TLSv1.3; client_body_buffer_size 128k; proxy_buffers 16 16k; {more}
                location / {{
                    {limits} limit_req zone=flood {"burst=10000" if tarpit else ""};
                    proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection $upgrading;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $remote_addr;
                    proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;
                    proxy_set_header X-Request-Id $request_id;
                }}
            }}"""
        return self.rig.nginx(http, port, self.core)

    def haproxy(self, *, tls: bool = False, defers: bool = False, tarpit: bool = False) -> Server:
        port = free_port()
        secure = ""
        if tls:
            pair = self.rig.write(f"{port}.pem", "".join(Path(name).read_text() for name in self.rig.certificate()))
            secure = f"ssl crt {pair} alpn h2,http/1.1"
        flooding = f"{{ req.hdr(x-api-key) -m str {FLOOD_KEY} }} {{ sc_http_req_rate(2) gt 1 }}"
        tracked = {"everyone": "int(1)", "ip": "src", "key": "req.hdr(x-api-key)"}
        rules = "".join(
            f"  http-request track-sc{index} {key} table {table}\n"
            f"  http-request deny deny_status 429 if {{ sc_http_req_rate({index}) gt {PLENTY} }}\n"
            for index, (table, key) in enumerate(tracked.items())
        )
        tables = "".join(
            f"backend {table}\n  stick-table type {kind} size 1m expire 1m store http_req_rate(1s)\n"
            for table, kind in zip(tracked, ["integer", "ip", "string"])
        )
        config = f"""
global
  nbthread 1
  maxconn 4000
defaults
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
  timeout tarpit 1s
frontend front
  bind 127.0.0.1:{port} {secure} {"defer-accept" if defers else ""}
{rules}  http-request {"tarpit" if tarpit else "deny"} deny_status 429 if {flooding}
  option forwardfor
  http-request set-header X-Forwarded-Proto http
  http-request set-header X-Forwarded-Host %[req.hdr(host)]
  http-request set-header X-Request-Id %[uuid]
  default_backend app
backend app
  http-reuse always
  server app 127.0.0.1:{self.backend.port}
{tables}"""
        return self.rig.start(["haproxy", "-db", "-f", self.rig.write(f"{port}.cfg", config)], port, self.core)

    def traefik(self, redis: Server) -> Server:
        port = free_port()
        store = f"average: {PLENTY}, burst: {PLENTY}, redis: {{ endpoints: ['127.0.0.1:{redis.port}'], poolSize: 64 }}"
        config = f"""
http:
  routers:
    app: {{ rule: 'PathPrefix(`/`)', service: app, middlewares: [everyone, ip, key] }}
  services:
    app: {{ loadBalancer: {{ servers: [{{ url: 'http://127.0.0.1:{self.backend.port}' }}] }} }}
  middlewares:
    everyone: {{ rateLimit: {{ {store}, sourceCriterion: {{ requestHost: true }} }} }}
    ip: {{ rateLimit: {{ {store} }} }}
    key: {{ rateLimit: {{ {store}, sourceCriterion: {{ requestHeaderName: X-API-Key }} }} }}
"""
        flags = [
            f"--entrypoints.web.address=127.0.0.1:{port}",
            f"--providers.file.filename={self.rig.write(f'{port}.yaml', config)}",
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
        ]
        return self.rig.start(["traefik", *flags], port, self.core)
