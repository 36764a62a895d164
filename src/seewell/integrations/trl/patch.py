"""Patches a model in place, so that a trainer that hands on ids alone never runs it blind."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from seewell.data.media import KINDS
from seewell.errors import BlindError, OptionError
from seewell.families.registry import recipe_for
from seewell.families.towers.chunks import parted
from seewell.families.wrappers import model_in
from seewell.integrations.trl.memory import Recent
from seewell.integrations.trl.once import encoded_once, frozen_state, is_sharded
from seewell.integrations.trl.redeeming import routes_of, supplying
from seewell.integrations.trl.tickets import FIRST, TICKETS, restored

Output = MutableMapping[str, Any]

_ATTRIBUTE = "_seewell_patch"
_FEATURE_BYTES = 2**30


def patch_model_for_trl(
    model: nn.Module, max_gigabytes: float | None = None
) -> Callable[[Output], Output]:
    """Make `model` encode each image once, and take back the media that `cache_fn` was given.

    Pass each processor output of a rollout to the returned `cache_fn`, and give the trainer the
    `input_ids` that the output then has. `max_gigabytes` bounds the media that is held.
    """
    if max_gigabytes is not None:
        if not max_gigabytes > 0:
            raise OptionError(f"max_gigabytes must be above 0, not {max_gigabytes}.")
        TICKETS.records.capacity = int(max_gigabytes * 1e9)
    patch = patch_of(model)
    patch.install()
    return patch.cache


def unpatch_model_for_trl(model: nn.Module) -> None:
    patch_of(model).remove()


def patch_of(model: nn.Module) -> "Patch":
    """That of the transformers model inside any wrappers."""
    inner = model_in(model)
    return vars(inner).get(_ATTRIBUTE) or Patch(inner)


class Patch:
    """Lives on the modules that it patches, so a deep copy of the model has one of its own."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._recipe = recipe_for(config.model_type)
        self._ids = {kind: getattr(config, f"{kind}_token_id", None) for kind in KINDS}
        self._memory = Recent(_FEATURE_BYTES)
        self._earlier: dict[str, Any] = {}
        self._is_on = self._is_supplied = False
        backbone, tower = model.base_model, model.base_model.get_encoder(modality="image")
        self._places = {"forward": (model, "forward"), "generate": (model, "generate")}
        if "_original_forward" in vars(model):  # Accelerate could not unwrap a later patch.
            del self._places["forward"]
        self._places["backbone"] = backbone, "forward"
        if tower is not backbone and config.get_text_config().model_type in self._recipe.tested:
            self._places["tower"] = tower, "forward"

    def install(self) -> None:
        self._is_on = True
        for role, (module, name) in self._places.items():
            if role not in self._earlier:
                self._earlier[role] = vars(module).get(name)
                vars(module)[name] = MethodType(_method(role, getattr(module, name)), module)
                vars(module)[_ATTRIBUTE] = self

    def remove(self) -> None:
        """Where another wrapper lies over ours, ours stays and does nothing."""
        self._is_on, self._memory = False, Recent(_FEATURE_BYTES)
        for role, (module, name) in self._places.items():
            if getattr(vars(module).get(name), "role", None) == role:
                del vars(module)[name]
                if (earlier := self._earlier.pop(role)) is not None:
                    vars(module)[name] = earlier
        for module, _ in () if self._earlier else self._places.values():
            vars(module).pop(_ATTRIBUTE, None)

    def cache(self, output: Output) -> Output:
        """Hold the media of a processor's output, and write tickets for it into its ids."""
        backbone, given = self._model.base_model, output.get("input_ids")
        takers = [getattr(backbone, f"get_{kind}_features", None) for kind in KINDS]
        of_media = {name for t in filter(None, takers) for name in inspect.signature(t).parameters}
        ids = TICKETS.issue(output, set(self._ids.values()) - {None}, of_media)  # type: ignore[arg-type]
        for row, tickets in zip(given, ids, strict=True):  # type: ignore[arg-type]
            row[:] = tickets.to(row.device) if isinstance(row, Tensor) else tickets.tolist()
        return output

    @contextmanager
    def supplied(self) -> Iterator[None]:
        """Inside this, the caller sees to it that the backbone has its media."""
        earlier, self._is_supplied = self._is_supplied, True
        try:
            yield
        finally:
            self._is_supplied = earlier

    def call(self, role: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        module, name = self._places[role]
        own = self._earlier[role] or MethodType(getattr(type(module), name), module)
        if not self._is_on or (self._is_supplied and role != "tower"):
            return own(*args, **keywords)
        return getattr(self, f"_{role}")(own, args, keywords)

    def _forward(self, own: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if isinstance(labels := keywords.get("labels"), Tensor) and (labels >= FIRST).any():
            keywords["labels"] = restored(labels, TICKETS.claims(labels))["input_ids"]
        return own(*args, **keywords)

    def _backbone(self, own: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        names = list(inspect.signature(type(self._model.base_model).forward).parameters)[1:]
        with self._with_media(dict(zip(names, args, strict=False)) | keywords) as arguments:
            return own(**arguments)

    def _generate(self, own: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        ids = args[0] if args else keywords.pop("inputs", keywords.get("input_ids"))
        keywords |= dict(zip(["generation_config", "logits_processor"], args[1:], strict=False))
        cache = keywords.get("cache") or keywords.get("past_key_values")
        if ids is not None and cache and (ids[:, : cache.get_seq_length()] >= FIRST).any():
            raise BlindError("generate cannot go on from a cache that holds tickets. Leave it out.")
        with self._with_media(keywords | ({} if ids is None else {"input_ids": ids})) as arguments:
            outputs = own(**arguments)
        if ids is not None and (ids >= FIRST).any():  # What it returns may be trained on.
            rows = getattr(outputs, "sequences", outputs)
            rows[:, : ids.shape[1]] = ids.repeat_interleave(len(rows) // len(ids), dim=0)
        return outputs

    def _tower(self, own: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tower = self._places["tower"][0]
        parts = parted(tower, args, keywords, self._recipe.joins_frames)
        if parts is None or "cu_seqlens" in parts.options or is_sharded(tower):
            return own(*args, **keywords)
        return encoded_once(own, parts, frozen_state([tower]), self._memory)

    @contextmanager
    def _with_media(self, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """`given` with true ids, and with the media of its tickets unless it brings its own."""
        present = {name: each for name, each in given.items() if each is not None}
        if (ids := present.get("input_ids")) is None:
            yield given
            return
        claims = TICKETS.claims(ids)
        tokens = restored(ids, claims)
        inputs = {
            "image": "pixel_values",
            "video": "pixel_values_videos",
            "audio": "input_features",
        }
        brought = {kind for kind, name in inputs.items() if name in present}
        brought |= {kind for kind, each in present.get("mm_encoder_outputs", {}).items() if each}
        ids_of = {kind: each for kind, each in self._ids.items() if each is not None}
        shown = {kind for kind, each in ids_of.items() if (tokens["input_ids"] == each).any()}
        # Some models mark a video's frames as images, or take them as images.
        is_crossed = bool(brought - shown - {"audio"})
        for kind in shown - brought - ({"image", "video"} if is_crossed else set()):
            if (ids == ids_of[kind]).any():
                raise BlindError(
                    f"A row has {kind} placeholders, and nothing says which {kind} they stand for. "
                    "Pass each processor output to cache_fn, and use the input_ids that it then "
                    "has. If the model sampled the placeholder, suppress that token."
                )
        routes = {
            route
            for claim in claims
            for route, is_own in routes_of(self._model.config, claim.record).items()
            if is_own[claim.entries].any()
        }
        if brought - {"audio"} and routes - brought - {"audio"}:
            raise BlindError(
                "A row has images and a video, and only one kind was passed. Pass both or neither."
            )
        with (
            self.supplied(),
            supplying(
                self._model, tokens["input_ids"], claims, routes - brought, self._remembered
            ) as media,
        ):
            yield given | tokens | media | {k: v for k, v in present.items() if k != "input_ids"}

    def _remembered(self, key: tuple[object, ...], compute: Callable[[], Any]) -> Any:
        backbone = self._model.base_model
        state = frozen_state([p for p in backbone.children() if p is not backbone.get_decoder()])
        if state is None:
            return compute()
        if (found := self._memory.get((state, *key))) is None:
            with torch.no_grad():
                self._memory.put((state, *key), found := compute())
        return found


def _method(role: str, replaced: Any) -> Any:
    """A function of the module alone, so that it can be bound to a copy.

    It has no `__wrapped__`, which Accelerate would follow to unwrap it.
    """

    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        return vars(self)[_ATTRIBUTE].call(role, args, keywords)

    own = inspect.signature(replaced)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(method).update(
        role=role, __signature__=own.replace(parameters=[first, *own.parameters.values()])
    )
    return method
