"""The errors that the proxy itself gives, in vLLM's shape. An engine's errors pass untouched."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from baton_proxy.formats import loose_json

_MAX_QUOTED_CHARS = 200
_MAX_PARSED_BYTES = 64 << 10


class ApiError(Exception):
    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Hold an engine's error, or one that is the same as vLLM's on every route."""
        super().__init__(status, body)
        self.status = status
        self.body = body
        self.headers = dict(headers or {})
        self.reason: str | None = None  # of a 429 of the proxy's own; a metric label


class OwnError(ApiError):
    """An error that is worded by the proxy, and takes the shape of its route's."""


def error_body(status: int, message: str, param: str | None = None, kind: str = "") -> bytes:
    kind = kind or HTTPStatus(status).phrase
    return loose_json.encode(
        {"error": {"message": message, "type": kind, "param": param, "code": status}}
    )


def as_json(error: ApiError) -> bytes:
    """Return an error as one line of JSON in OpenAI's shape, to go into a stream event."""
    match fields := loose_json.decode(error.body):
        case {"error": {"message": str()}}:
            return loose_json.encode(fields)
    return error_body(502, f"The engine failed with status {error.status}.")


def is_in_vllms_shape(body: bytes) -> bool:
    """Return whether an error looks like vLLM's. A gateway's is mostly text, HTML or other JSON."""
    if len(body) > _MAX_PARSED_BYTES:  # only vLLM quotes a request at length
        return True
    fields = loose_json.decode(body)
    return isinstance(fields, dict) and not fields.keys().isdisjoint(("error", "detail", "object"))


def bad_request(message: str) -> ApiError:
    return OwnError(400, error_body(400, message))


def broken_json(error: json.JSONDecodeError) -> ApiError:
    where, context = f"body.{error.pos}", {"error": error.msg}
    return _invalid("json_invalid", where, "JSON decode error", "<dict of 0 items>", ctx=context)


def not_an_object(value: object) -> ApiError:
    if value is None:
        return _invalid("missing", "body", "Field required", "None")
    shown = f"<list of {len(value)} items>" if isinstance(value, list) else str(value)
    if len(shown) > _MAX_QUOTED_CHARS:
        shown = f"{shown[:_MAX_QUOTED_CHARS]}...[truncated]"
    cause = "Input should be a valid dictionary or object to extract fields from"
    return _invalid("model_attributes_type", "body", cause, shown)


def _invalid(kind: str, where: str, cause: str, shown: str, **more: object) -> ApiError:
    """Build vLLM's validation error here, since a body that cannot be screened is never sent."""
    details = {"type": kind, "loc": where, "msg": cause, "input": shown, **more}
    return ApiError(400, error_body(400, f"1 validation error:\n  {details}", where))


def too_deep(limit: int) -> ApiError:
    return bad_request(f"The request body is nested too deep: over {limit} levels of JSON.")


def too_many(limit: int, things: str) -> ApiError:
    return bad_request(f"The request body has over {limit:,} {things}.")


def encoded(encoding: str) -> ApiError:
    message = f"The request body is encoded with {encoding[:_MAX_QUOTED_CHARS]}; send it unencoded."
    return OwnError(415, error_body(415, message), {"accept-encoding": "identity"})


def no_such_response(name: str) -> ApiError:
    message = f"Response with id '{name}' not found."  # vLLM's words
    return ApiError(404, error_body(404, message, "response_id", "invalid_request_error"))


def quarantined(secs: int) -> ApiError:
    message = f"Two engines failed under a request like this one; it is refused for {secs} s more."
    return OwnError(422, error_body(422, message), {"retry-after": str(secs)})


def overloaded(retry_secs: int, reason: str) -> ApiError:
    return _too_many_requests("The server is at capacity.", retry_secs, reason)


def over_limit(team: str, limit: str, most: int, retry_secs: int) -> ApiError:
    name = limit.replace("_", "-")
    cause = f"Team {team} is over its limit {name}, which is {most}."
    return _too_many_requests(cause, retry_secs, limit, name)


def _too_many_requests(cause: str, secs: int, reason: str, param: str | None = None) -> ApiError:
    body = error_body(429, f"{cause} Try again in {secs} s.", param)
    error = OwnError(429, body, {"retry-after": str(secs)})
    error.reason = reason
    return error


def no_such_model(name: str) -> ApiError:
    message = f"The model `{name}` does not exist."  # vLLM's words
    return OwnError(404, error_body(404, message, "model", "NotFoundError"))


def not_found() -> ApiError:
    return ApiError(404, b'{"detail":"Not Found"}')


def wrong_base_url(path: str, meant: str) -> ApiError:
    fix = "leave /v1 out of" if path.startswith("/v1/") else "add /v1 to"
    message = f"There is no route {path}. Call {meant}: {fix} the client's base URL."
    return ApiError(404, error_body(404, message))


def unauthorized() -> ApiError:
    return ApiError(401, b'{"error":"Unauthorized"}')


def not_admin(is_beside_clients: bool, has_key: bool) -> ApiError:
    cause = "From another machine, or by another name than localhost,"
    cause = "On a port with client keys," if is_beside_clients else cause
    message = f"{cause} this route needs the proxy's --admin-key as a bearer token."
    message += "" if has_key else " This proxy was started without one."
    return ApiError(401, error_body(401, message))


def invalid(message: str, param: str) -> ApiError:
    """Build the 400 with which vLLM refuses a parameter."""
    body = error_body(400, f"{message} (parameter={param})", param, "BadRequestError")
    return ApiError(400, body)


def method_not_allowed(allowed: str) -> ApiError:
    return ApiError(405, b'{"detail":"Method Not Allowed"}', {"allow": allowed})


def too_large(limit_bytes: int) -> ApiError:
    return OwnError(413, error_body(413, f"The request body is over {limit_bytes} bytes."))


def engines_failed(count: int) -> ApiError:
    many = "Two" if count == 2 else "Several"
    return OwnError(502, error_body(502, f"{many} engines failed while they ran this request."))


def unavailable(cause: str) -> ApiError:
    return OwnError(503, error_body(503, f"{cause} Try again."), {"retry-after": "1"})


def no_engine() -> ApiError:
    return unavailable("No engine is ready.")


def shutting_down() -> ApiError:
    error = unavailable("The proxy is shutting down.")
    error.headers["connection"] = "close"
    return error


def not_an_answer(status: int) -> ApiError:
    message = f"The engine's server answered with status {status}, and not as vLLM would."
    return OwnError(502, error_body(502, message))


def engine_lost() -> ApiError:
    return OwnError(502, error_body(502, "The engine failed before the answer was complete."))
