"""How the server describes itself to SGLang's clients: routers, and trainers that attach to it."""

from aiohttp import web

import expertly
from expertly.server.service import Service
from expertly.server.wire import Json


class DiscoveryRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        handlers = (self.server_info, self.model_info)
        return [web.get(f"/{old}{each.__name__}", each) for each in handlers for old in ("", "get_")]

    async def model_info(self, _: web.Request) -> web.Response:
        return web.json_response(self._model())

    async def server_info(self, request: web.Request) -> web.Response:
        """Under the names of SGLang's options, since trainers compare them with their own."""
        llm, settings = self._service.model.llm, self._service.settings
        host = request.url.host or settings.host  # as the caller knows it, which is never 0.0.0.0
        info = {
            "version": expertly.__version__,
            "host": f"[{host}]" if ":" in host else host,
            "port": request.url.port,
            "dtype": "bfloat16",
            "context_length": llm.max_context,
            "logprobs_mode": settings.logprobs_mode or "raw",
            "disaggregation_mode": "null",
            "enable_memory_saver": False,
            "enable_return_routed_experts": True,
            "tp_size": len(llm.ranks),
            **dict.fromkeys(("dp_size", "pp_size", "ep_size", "nnodes", "gpu_id_step"), 1),
            "node_rank": 0,
            "base_gpu_id": int(llm.device.partition(":")[2] or 0),
        }
        return web.json_response(self._model() | info | dict(settings.reported))

    def _model(self) -> Json:
        model = self._service.model
        return {
            "model_path": model.name,
            "served_model_name": model.name,
            "model_type": model.llm.info.family,
            "is_generation": True,
            "has_image_understanding": False,
            "has_audio_understanding": False,
            "weight_version": model.label(),
        }
