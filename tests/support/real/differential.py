"""The same requests to a cluster and to one plain engine, many made from its OpenAPI document."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.answers import MESSAGES, assert_alike, observe, request_for

_PLAIN_VALUES = {
    "boolean": [True, False],
    "integer": [2, 0, -1, 1 << 40],
    "number": [0.5, 1.5, -3.0],
    "string": ["é a", ""],
}
_THE_PROXYS = ("kv_transfer_params",)  # it removes this, which has tests of its own
_MAX_DEPTH = 4
# After a 500 vLLM closes the connection without a word, under the next request if it was kept.
_HEADERS = {"content-type": "application/json", "connection": "close"}


def fields_of(document, path):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    properties = _resolve(document, schema)["properties"]
    return {name: field for name, field in properties.items() if name not in _THE_PROXYS}


def values_for(document, schema, depth=0):
    """Values that fit a schema's types, the likeliest to be accepted first."""
    schema = _resolve(document, schema)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        lists = [values_for(document, option, depth) for option in options[:4]]
        return [values[n] for n in range(4) for values in lists if n < len(values)]
    if "const" in schema or "enum" in schema:
        return schema.get("enum") or [schema["const"]]
    kind = schema.get("type", "string")
    if kind == "array" and depth < _MAX_DEPTH:
        return [[item] for item in values_for(document, schema.get("items", {}), depth + 1)[:2]]
    if kind == "object" and depth < _MAX_DEPTH:
        if not (properties := schema.get("properties")):
            return [{"5": 1}, {}]
        firsts = {k: values_for(document, v, depth + 1)[:1] for k, v in properties.items()}
        least = {key: value for key in schema.get("required", ()) for value in firsts[key]}
        return [*[least | {key: value} for key in firsts for value in firsts[key]][:6], least]
    return _PLAIN_VALUES.get(kind, [])


def generated_requests(document, path, model, is_thorough):
    """Every field at least once. Thorough: each value and a wrong type, streamed and not."""
    # Sampling must come out the same on both sides, and /v1/messages has no seed.
    steady = {"top_k": 1} if path == MESSAGES else {"seed": 7}
    for number, (name, schema) in enumerate(fields_of(document, path).items()):
        values = values_for(document, schema)
        assert values, name
        for value in [*values[:6], None, [[{}]]] if is_thorough else values[:1]:
            for stream in (False, True) if is_thorough else (number % 2 == 0,):
                if value is None and name.startswith("max_"):
                    continue  # the answer would fill the context
                yield request_for(path, model, limit=2, stream=stream, **steady) | {name: value}


def compare(cluster, path, bodies):
    """Fails with every request that is answered differently. Returns the statuses."""

    def run(body):
        how = {"content" if isinstance(body, bytes) else "json": body, "headers": _HEADERS}
        ours = observe(cluster.proxy.http.post(path, **how))
        try:
            theirs = observe(cluster.plain.http.post(path, **how))
        except httpx.RemoteProtocolError:
            # vLLM breaks the connection of a /v1/responses stream that fails; the proxy says so.
            assert ours["status"] == 502 or ours["content"]["others"][-1]["type"] == "error"
            return 500
        try:
            assert_alike(ours, theirs)
        except AssertionError:
            return f"{str(body)[:500]}\n  cluster: {ours}\n  engine:  {theirs}"
        return theirs["status"]

    def run_unless_masked(body):
        # vLLM 0.30 can leave one request's `allowed_token_ids` on another in the same batch.
        return None if isinstance(body, dict) and body.get("allowed_token_ids") else run(body)

    bodies = list(bodies)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run_unless_masked, bodies))
    results = [result or run(body) for result, body in zip(results, bodies, strict=True)]
    differences = [result for result in results if isinstance(result, str)]
    assert not differences, f"{len(differences)} of {len(results)}:\n" + "\n".join(differences)
    return results


def assert_split_and_alike(cluster, path, bodies):
    with cluster.watch() as work:
        assert set(compare(cluster, path, bodies)) == {200}
    assert work.recomputes() == 0
    assert work.computed <= len(bodies) < work.loaded


def _resolve(document, schema):
    name = schema.get("$ref", "").rpartition("/")[2]
    return document["components"]["schemas"][name] if name else schema
