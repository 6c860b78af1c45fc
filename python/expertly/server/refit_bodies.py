"""The bodies of the routes that control the engine, with SGLang's fields."""

from typing import Annotated, Any, ClassVar, Literal

from expertly.server.body import Body, Hints, must_be

DEFAULT_GROUP = "weight_update_group"


class Command(Body):
    # Every refit empties the prefix cache and keeps the graphs valid, and there is no PyTorch here.
    HINTS: ClassVar[Hints] = (
        *("flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step", "is_async"),
        *("rid", "control_id"),
    )


class Pause(Command):
    mode: str = "abort"


class Flush(Command):
    HINTS = ("timeout_s",)  # It never has to wait for requests to end.


class Update(Command):
    weight_version: str | None = None
    abort_all_requests: bool = False


class Selection(Command):
    selector: Literal["all", "target"] = "all"  # the same, without a draft model


class FromDisk(Update):
    model_path: str = ""
    load_format: Literal["auto", "safetensors"] = "auto"
    keep_pause: bool = False


class FromBucket(Update):
    refit_id: str | None = None
    bucket: dict[str, Any] | None = None
    commit: bool = False
    abandon: bool = False
    partial: bool = False


class InGroup(Command):
    group_name: str = DEFAULT_GROUP


class Invitation(InGroup):
    master_address: str = ""
    master_port: int = 0
    rank_offset: int = 0
    world_size: int = 0
    backend: str = "nccl"


class FromBroadcast(Update, Selection, InGroup):
    names: list[Any] = []
    dtypes: list[Any] = []
    shapes: list[Any] = []


class NewVersion(Command):
    new_version: str
    abort_all_requests: bool = True


class PostProcess(Command):
    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


class Memory(Command):
    tags: Annotated[
        list[Literal["weights", "kv_cache", "cuda_graph"]],
        must_be("a list of 'weights', 'kv_cache' and 'cuda_graph'"),
    ] = []

    def kinds(self) -> set[str]:
        return {"weights", "kv_cache"} & set(self.tags or ("weights", "kv_cache"))
