"""A `rollout_func` that plays a seewell environment for TRL's GRPOTrainer."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from seewell.data.rows import Rows
from seewell.encoder.cache import FeatureCache
from seewell.encoder.encoder import Encoder
from seewell.engine.sampling import Sampler
from seewell.errors import DataError, OptionError
from seewell.families.family import Family
from seewell.families.wrappers import modes_restored
from seewell.integrations.collator import batch_of
from seewell.integrations.trl.patch import patch_model_for_trl, patch_of
from seewell.model import load
from seewell.options import PromptOptions, TrlRolloutOptions
from seewell.rollouts.environment import Environment
from seewell.rollouts.episode import Episode
from seewell.rollouts.playing import Player, seed_of

_OF_THE_TRAINER = ("temperature", "top_p", "group_size", "reward", "reward_weight", "env")


class EnvironmentRollouts:
    """Give it to GRPOTrainer as `rollout_func`, with its `reward` and its `dataset`.

    The keywords are those of `TrlRolloutOptions`. Sampling follows the trainer's config.
    """

    def __init__(self, env: Callable[[], Environment], **options: Any) -> None:
        self._make, self._options = env, TrlRolloutOptions.of(options)
        if sampling := self._options.model_fields_set & {*_OF_THE_TRAINER}:
            raise OptionError(f"{min(sampling)}: set this in the trainer or its config.")
        self._player: Player | None = None
        self._calls = count()

    @staticmethod
    def dataset(tasks: Sequence[Mapping[str, Any]] | int) -> Any:
        """A row for each task, or for each of that many empty ones. TRL hands on only a prompt."""
        import datasets

        listed = [{}] * tasks if isinstance(tasks, int) else tasks
        return datasets.Dataset.from_dict({"prompt": list(map(json.dumps, listed))})

    @staticmethod
    def reward(episode_reward: list[float | None], **_: object) -> list[float | None]:
        """None for an episode that crashed."""
        return episode_reward

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        network, call = trainer.accelerator.unwrap_model(trainer.model), next(self._calls)
        cache = patch_model_for_trl(network)
        if trainer.ref_model is not None:
            patch_model_for_trl(trainer.ref_model)
        size = trainer.num_generations if network.training else trainer.num_generations_eval
        # A group may span processes, and shares its seed all the same.
        first = trainer.accelerator.process_index * len(prompts)
        seeds = {
            row: seed_of(trainer.args.seed, trainer.state.global_step, call, (first + row) // size)
            for row in range(len(prompts))
        }
        episodes = [Episode(row, member=row) for row in seeds]
        with modes_restored(network), patch_of(network).supplied():
            self._player = self._player or self._new_player(network, trainer)
            self._player.play(Rows(list(map(_task, prompts)), self._options), episodes, seeds)
            self._encoder.finish_step()
        rows = [self._row(episode, cache) for episode in episodes]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _new_player(self, network: Any, trainer: Any) -> Player:
        args = trainer.args
        if args.top_k or args.min_p or args.use_vllm or args.generation_kwargs:
            raise OptionError(
                "EnvironmentRollouts samples without top_k, min_p, use_vllm or generation_kwargs."
            )
        sampling = {"temperature": args.temperature, "top_p": args.top_p}
        sampling |= {"max_new_tokens": args.max_completion_length}
        sampling |= {"repetition_penalty": args.repetition_penalty}
        sampling |= {"seed": seed_of(args.seed, trainer.accelerator.process_index)}
        sampling |= {"template_option": args.chat_template_kwargs or {}}
        options = TrlRolloutOptions.of(sampling | self._options.given(TrlRolloutOptions))
        if options.history:
            raise OptionError("history: TRL trains an episode as one sequence, which keeps it all.")
        settings = options.given(PromptOptions) | {"device": str(network.device)}
        self._family: Family = load(network, trainer.processing_class, **settings).family
        self._family.tower.layouts = None  # The patch remembers only the tower's own forward.
        self._encoder = Encoder(self._family, FeatureCache(0, None, 0), options.max_batch_tokens)
        self._encoder.lend_inputs()
        sampler = Sampler(self._family, options)
        return Player(self._family, self._encoder, sampler, self._make, options, appends=True)

    def _row(self, episode: Episode, cache: Callable[[Any], Any]) -> dict[str, Any]:
        ids, start = [min(self._family.template.end_ids)] * 2, 1  # For one that crashed at once.
        logprobs, is_acted = np.zeros(2), np.zeros(2, dtype=int)
        if episode.actions:
            last = episode.actions[-1]
            whole = last.context.continued(last.completion.token_ids)
            ids = cache(batch_of(self._family, [whole], "right"))["input_ids"][0].tolist()
            start = len(episode.actions[0].context)
            logprobs, is_acted = np.zeros(len(ids)), np.zeros(len(ids), dtype=int)
        for action in episode.actions:
            span = slice(len(action.context), len(action.context) + len(action.completion.logprobs))
            logprobs[span], is_acted[span] = action.completion.logprobs, 1
        return {
            "prompt_ids": ids[:start],
            "completion_ids": ids[start:],
            "logprobs": logprobs[start:].tolist(),
            "env_mask": is_acted[start:].tolist(),
            "episode_reward": episode.reward,
        }


def _task(prompt: object) -> Any:
    try:
        return json.loads(prompt)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise DataError(
            "A prompt is no task. Make the rows with rollouts.dataset(tasks)."
        ) from None
