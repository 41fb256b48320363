"""The errors that the proxy itself gives, in vLLM's shape. An engine's errors pass untouched."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec


class ApiError(Exception):
    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, body)
        self.status = status
        self.body = body
        self.headers = dict(headers or {})


def error_body(status: int, message: str) -> bytes:
    kind = HTTPStatus(status).phrase
    return msgspec.json.encode(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}
    )


def bad_request(message: str) -> ApiError:
    return ApiError(400, error_body(400, message))


def unauthorized() -> ApiError:
    return ApiError(401, b'{"error":"Unauthorized"}')


def not_admin() -> ApiError:
    message = "From another machine this route needs the proxy's --admin-key as a bearer token."
    return ApiError(401, error_body(401, message))


def method_not_allowed() -> ApiError:
    return ApiError(405, b'{"detail":"Method Not Allowed"}', {"allow": "POST"})


def too_large(limit_bytes: int) -> ApiError:
    return ApiError(413, error_body(413, f"The request body is over {limit_bytes} bytes."))


def engines_failed() -> ApiError:
    return ApiError(502, error_body(502, "Two engines failed while they ran this request."))


def unavailable(cause: str) -> ApiError:
    return ApiError(503, error_body(503, f"{cause} Try again."), {"retry-after": "1"})


def no_engine() -> ApiError:
    return unavailable("No engine is ready.")


def engine_lost() -> ApiError:
    return ApiError(502, error_body(502, "The engine failed before the answer was complete."))
