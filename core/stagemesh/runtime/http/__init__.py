"""The HTTP server: access, limits, health, status, and the frontends' routes."""

from stagemesh.runtime.http.access import Access
from stagemesh.runtime.http.routes import NodeApi
from stagemesh.runtime.http.server import listen, serve_http

__all__ = ["Access", "NodeApi", "listen", "serve_http"]
