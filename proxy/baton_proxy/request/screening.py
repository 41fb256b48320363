"""Refuses what a request may not send to an engine, and keeps teams' prefix caches apart."""

from baton_connector.wire.salts import id_suffix
from baton_proxy.dialects.route import Route
from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.scraper import learn_release
from baton_proxy.formats import errors, headers, media
from baton_proxy.formats.body import Body
from baton_proxy.loop.pacing import Steps
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.teams import salts

EMBEDS_REFUSAL = "You must set `--enable-mm-embeds` to input `{}`"  # vLLM's words


def screen(
    services: Services, route: Route, body: Body, secret: bytes | None
) -> Steps[tuple[Body, salts.Salt | None]]:
    """Return the body for the engines, and its team's cache salt if any. Raises `ApiError`."""
    fleet = services.fleet
    if route.takes_media and not (services.settings.enable_mm_embeds or fleet.all_screen_embeds()):
        for value in (yield from media.fields_naming(body, b"_embeds")).values():
            _check_embeds(services, body.model(), value)
    if secret is None:
        return body, None
    if route.takes_media:
        body = yield from salts.with_own_media(body, secret)
    if not route.needs_core:
        return body, None
    salt = salts.team_salt(body, secret)
    return salts.with_salt(body, salt), salt


async def salted_headers(request: Request, engine: Engine, salt: salts.Salt) -> bytes:
    """Return a leg's headers, with the salt in its id if vLLM would drop it from the body.

    Raises `ApiError` if the engine would cache the prompt without its salt.
    """
    release = await learn_release(request.services.calls, engine)
    if release and release >= request.route.keeps_salt_from:
        return request.headers
    if engine.traits and engine.traits.reads_salt_in_id:
        suffix = request.stream.concealed = id_suffix(salt.text)
        return headers.with_id_suffix(request.headers, request.id, suffix)
    if release and engine.work.report and engine.work.report.says_it_caches:
        raise errors.bad_request(
            f"This engine's vLLM ignores cache_salt on {request.route.path}, so teams would share "
            "their prompts there. It needs this release's BatonConnector, or "
            "--no-enable-prefix-caching."
        )
    return request.headers


def _check_embeds(services: Services, model: str | None, messages: object) -> None:
    """Refuse media embeddings, which vLLM accepts since 0.30 on any engine that loads KV."""
    fleet = services.fleet
    if (engines := [e for e in fleet if model in e.models]) and all(
        engine.identity.screens_embeds for engine in engines
    ):
        return
    for part in media.parts_in(messages):
        if kind := next((k for k in media.EMBEDS if k in part or k == part.get("type")), None):
            raise errors.invalid(EMBEDS_REFUSAL.format(kind), kind)
